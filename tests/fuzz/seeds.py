"""Names each program by a seed, and shrinks the program of a seed.

Hypothesis draws a seed's choices evenly, from random bytes. Its own search favours small programs and
repeats them with small changes, which suits a long run less.
"""

import contextlib
import random
import time
from collections.abc import Callable

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from tests.fuzz.generator import programs

_BYTES = 8192  # the most that hypothesis draws for one example


class _Found(Exception):
    """A program is of the kind that is wanted."""


class _OutOfTime(BaseException):
    """Not an `Exception`, which hypothesis would try to shrink."""


def _search(seed: int, family: str | None, is_wanted: Callable[[str], bool]):
    """Try the seed's program. Returns a function that goes on from there, if that program is wanted."""
    is_first, tried = True, []

    @settings(
        database=InMemoryExampleDatabase(),
        phases=[Phase.reuse, Phase.shrink],
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
        deadline=None,
        derandomize=False,
    )
    @given(programs(family), st.data())
    def test(text, data):
        if is_first:  # hypothesis takes a stored example that replays exactly to be shrunk already
            data.draw(st.booleans())
        tried.append(text)
        if is_wanted(text):
            raise _Found

    source = random.Random(f"{seed} {family}")
    while not tried:  # a few programs need more choices than there is room for
        with contextlib.suppress(_Found):
            test.hypothesis.fuzz_one_input(source.randbytes(_BYTES))
    is_first = False
    return test


def program_of(seed: int, family: str | None = None) -> str:
    texts = []
    _search(seed, family, texts.append)
    return texts[0]


def shrink(seed: int, family: str | None, still_fails: Callable[[str], bool], seconds: float) -> str:
    """The shortest program that fails as the seed's does, of those that there is time to try."""
    deadline, fails = time.monotonic() + seconds, {program_of(seed, family): True}

    def is_wanted(text):
        if len(fails) > 1 and time.monotonic() > deadline:
            raise _OutOfTime
        if text not in fails:
            fails[text] = still_fails(text)
        return fails[text]

    with contextlib.suppress(_Found, _OutOfTime):
        _search(seed, family, is_wanted)()
    return min(filter(fails.get, fails), key=len)
