"""Real numbers that break identities of real arithmetic. Each row of a tensor is hostile in its own way."""

import random

import torch


def _huge_mean(row, rng):
    """The spread is a few units in the last place or more, so that the row is not constant."""
    ratio = rng.choice([30, 1000, 1e5] if row.dtype is torch.float32 else [8, 30, 100])
    return row + rng.choice([-1, 1]) * ratio


def _peaked(row, rng):
    row[rng.randrange(len(row))] += rng.choice([8, 14, 25, 60])
    return row


ROWS = {
    "plain": lambda row, rng: row,
    "wide": lambda row, rng: row * rng.choice([3, 10]),
    "huge mean": _huge_mean,
    "sorted, with a huge mean": lambda row, rng: _huge_mean(row, rng).sort().values,
    "peaked": _peaked,
    "rising": lambda row, rng: (row * rng.choice([-20, 2, 20])).sort(descending=rng.random() < 0.3).values,
    "saturated": lambda row, rng: row * rng.choice([40, 100]),
    "ties": lambda row, rng: row.round().clamp(-1, 1),
    "zeros": lambda row, rng: row * 0,
    "tiny": lambda row, rng: row * rng.choice([1e-3, 1e-4]),
}


class Data:
    def __init__(self, rng: random.Random, dtype: torch.dtype):
        self.rng, self.dtype = rng, dtype
        self.generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def rows(self, count, length):
        spoilers = self.rng.choices(list(ROWS.values()), k=count)
        return torch.stack([spoil(self.normal(length), self.rng) for spoil in spoilers])

    def near(self, rows):
        """Like a student beside its teacher: the same, almost the same, or unrelated."""
        noise = self.rng.choice([0, 0.01, 1, None])
        return self.rows(*rows.shape) if noise is None else rows + noise * self.normal(*rows.shape)

    def vectors(self, *shape):
        """Queries, keys or values: all of one scale, and perhaps all close to one vector."""
        scale = self.rng.choice([1, 1, 1, 3, 3, 10, 1e-3])
        mean = self.rng.choice([0, 0, 0, 4, 30]) if scale <= 1 else 0
        return (self.normal(*shape) + mean * self.normal(shape[-1])) * scale

    def mask(self, count, length):
        """True where a position is visible."""
        position, rng = torch.arange(length), self.rng
        kinds = [
            lambda: torch.rand(length, generator=self.generator) < rng.choice([0.03, 0.5, 0.9]),
            lambda: position >= rng.randrange(length),
            lambda: position <= rng.randrange(length),
            lambda: position == rng.randrange(length),
            lambda: position >= 0,
        ]
        if rng.random() < 0.4:
            kinds.append(lambda: position < 0)
        return torch.stack([rng.choice(kinds)() for _ in range(count)])

    def labels(self, count, length):
        return torch.randint(length, (count,), generator=self.generator)
