"""The generator's only source of randomness: a tape of small numbers, which can be replayed and shrunk."""

import random

Tape = list[list[int]]  # a row for each step of the program


class Choices:
    """Draws from `seed`, or replays `tape`. Zero is the simplest choice, and a short row gives zeros."""

    def __init__(self, seed: int | None = None, tape: Tape | None = None):
        self._random = random.Random(seed) if tape is None else None
        self._replayed = tape
        self.tape: Tape = [[]]

    def next_row(self, wanted: bool = True) -> bool:
        """Start a row if one is `wanted`, or in a replay if the tape has another."""
        if self._replayed is not None:
            wanted = len(self.tape) < len(self._replayed)
        if wanted:
            self.tape.append([])
        return wanted

    def weighted(self, weights: dict):
        return list(weights)[self._draw(len(weights), list(weights.values()))]

    def _draw(self, count: int, weights=None) -> int:
        row = self.tape[-1]
        if self._random:
            (number,) = self._random.choices(range(count), weights)
        else:
            replayed = self._replayed[len(self.tape) - 1]
            number = replayed[len(row)] % count if len(row) < len(replayed) else 0
        row.append(number)
        return number

    def between(self, low: int, high: int) -> int:
        return low + self._draw(high - low + 1)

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
