"""The generator's only source of randomness. Hypothesis makes each choice, so it can shrink a program."""

import bisect
import itertools
from collections.abc import Callable
from functools import cache

from hypothesis import strategies as st

_GRAINS = 256  # into which a weighted choice is cut
# Hypothesis favours the numbers that it finds in the source of loaded modules. None holds one this large.
_FIRST = 7**21


@cache
def _one_of(count: int):
    return st.integers(_FIRST, _FIRST + count - 1)


class Choices:
    """The first option is the simplest, which shrinking moves towards."""

    def __init__(self, draw):
        self._draw = draw

    def between(self, low: int, high: int) -> int:
        return low + self._draw(_one_of(high - low + 1)) - _FIRST if high > low else low

    def weighted(self, weights: dict):
        totals = list(itertools.accumulate(weights.values()))
        return list(weights)[
            bisect.bisect(totals, (self.between(0, _GRAINS - 1) + 0.5) / _GRAINS * totals[-1])
        ]

    def pick(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def recent(self, options):
        """One of `options`, likelier the later it stands."""
        return options[-1 - self.weighted({age: 0.45**age + 0.02 for age in range(len(options))})]

    def chance(self, probability: float) -> bool:
        return self.weighted({False: 1 - probability, True: probability})

    def shuffled(self, items, probability: float = 1.0) -> list:
        items = list(items)
        if len(items) < 2 or not self.chance(probability):
            return items
        return [items.pop(self.between(0, len(items) - 1)) for _ in range(len(items))]

    def perhaps(self, probability: float, action: Callable[[], None]) -> bool:
        """Whether `action` was taken. Its choices are one draw, which shrinking can delete as a whole."""

        def decide():
            if taken := self.chance(probability):
                action()
            return taken

        return self._draw(st.builds(decide))
