"""A long run of random programs: `python -m tests.fuzz --count 20000`. Give it files to run those instead."""

import argparse
import re
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz.checks import Case, ScriptRefused, checks_for, every_check
from tests.fuzz.choices import Choices
from tests.fuzz.generator import FAMILIES, generate
from tests.fuzz.shrinking import shrink


class _TooSlow(BaseException):
    """Not an `Exception`, which the code that it interrupts might wrap."""


def _interrupt(*_):
    raise _TooSlow


def _kind(error: BaseException) -> str:
    """What failures with one cause are likely to have in common."""
    while error.__cause__ and not isinstance(error, AssertionError):
        error = error.__cause__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = re.sub(r"%\w+|-?\d+", "_", str(error).partition("\n")[0].partition(", in ")[0])
    return f"{type(error).__name__} in {frame.name}: {message[:70]}"


def _first_failure(text: str, checks, seconds: int = 0):
    """The check that fails, if any does, and its error."""
    failing = []
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(seconds)
    try:
        case = Case(text)
        for check, variant in checks:
            failing = [(check, variant)]
            check(case, variant)
    except (Exception, _TooSlow) as error:
        return failing, error
    finally:
        signal.alarm(0)
    return None, None


def _fuzz(options) -> int:
    kinds, refused = Counter(), 0
    options.out.mkdir(parents=True, exist_ok=True)
    for done, seed in enumerate(range(options.seed, options.seed + options.count), 1):
        choices = Choices(seed)
        text = generate(choices, options.family)
        failing, error = _first_failure(text, checks_for(text, seed, options.compile_every), options.seconds)
        if isinstance(error, ScriptRefused):
            refused += 1
        elif error:
            kind = _kind(error)
            kinds[kind] += 1
            print(
                f"seed {seed} {[(check.__name__, variant) for check, variant in failing]}: {kind}", flush=True
            )

            def still_fails(smaller, failing=failing, kind=kind):
                error = _first_failure(smaller, failing, options.seconds)[1]
                return error is not None and _kind(error) == kind

            if kinds[kind] <= options.shrink and not isinstance(error, _TooSlow):
                text = shrink(choices.tape, options.family, still_fails, options.shrink_seconds)
            (options.out / f"{seed}.mlir").write_text(text)
        if done % 100 == 0 or done == options.count:
            print(f"{done} programs, {kinds.total()} failed, {refused} scripts refused", flush=True)
    return kinds.total()


def _replay(paths) -> int:
    failures = 0
    for path in paths:
        text = path.read_text()
        failing, error = _first_failure(text, every_check(text))
        print(
            path, [(check.__name__, variant) for check, variant in failing] if error else "passes", flush=True
        )
        if error:
            failures += 1
            traceback.print_exception(error, limit=-6, file=sys.stdout)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--family", choices=FAMILIES)
    parser.add_argument("--compile-every", type=int, default=10, help="compile every Nth program for a GPU")
    parser.add_argument("--seconds", type=int, default=60, help="after which a program counts as failed")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures of each kind to shrink")
    parser.add_argument("--shrink-seconds", type=float, default=15)
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where failures are written")
    options = parser.parse_args()
    sys.exit(bool(_replay(options.files) if options.files else _fuzz(options)))


if __name__ == "__main__":
    main()
