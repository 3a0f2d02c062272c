"""Makes a failing program smaller by simplifying the tape that it was generated from."""

import time
from collections.abc import Callable, Iterator

from tests.fuzz.choices import Choices, Tape
from tests.fuzz.generator import generate


def _edits(tape: Tape) -> Iterator[Tape]:
    """Tapes with a step dropped, then with a run of choices zeroed or dropped: long runs first."""
    for row in reversed(range(1, len(tape))):
        yield tape[:row] + tape[row + 1 :]
    for length in (256, 64, 16, 4, 1):
        for row, numbers in enumerate(tape):
            for start in range(1 if row == 0 else 0, len(numbers), length):
                if any(run := numbers[start : start + length]):
                    for middle in ([0] * len(run), []):
                        yield [
                            *tape[:row],
                            numbers[:start] + middle + numbers[start + length :],
                            *tape[row + 1 :],
                        ]


def shrink(tape: Tape, family: str | None, still_fails: Callable[[str], bool], seconds: float) -> str:
    deadline = time.monotonic() + seconds
    best = generate(Choices(tape=tape), family)
    tried, edits = {best}, _edits(tape)
    while time.monotonic() < deadline and (edit := next(edits, None)):
        choices = Choices(tape=edit)
        text = generate(choices, family)
        if text not in tried and len(text) < len(best):
            tried.add(text)
            if still_fails(text):
                best, edits = text, _edits(choices.tape)
    return best
