"""Random sizes, tensors and index tensors, all from one seed."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.support.tensors import DTYPES


class Case(NamedTuple):
    function: Callable
    reference: Callable
    """Takes float64 copies. It gives NaN where a value is not specified."""
    arguments: dict
    updated: tuple = ()
    trains: bool = False
    rounds_to: tuple = ()
    """The arguments to whose dtypes values are rounded between stages."""
    stages: int = 1


class Draw(random.Random):
    def __new__(cls, seed, device):
        return super().__new__(cls, seed)  # which takes one argument at most in Python 3.10

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.generator = device, torch.Generator().manual_seed(seed)
        self.main_dtype = self.choice(DTYPES)
        # Tidy calls reach the tuned kernels, and the others the general ones.
        self.untidiness = self.choice([0, 0.1, 0.6])

    def chance(self, probability=0.5):
        return self.random() < probability

    def size(self, most, least=1):
        """Mostly small, often a multiple of 8, and now and then one less than ``least``."""
        if self.chance(0.01):
            return least - 1
        if most >= 16 and self.chance(0.3):
            return max(8 * self.size(most // 8), least)
        return int(least * ((most + 1) / least) ** self.random())

    def divisor(self, size):
        return self.choice([1] + [n for n in range(1, size + 1) if size % n == 0])

    def maybe(self, value):
        return value if self.chance(0.6) else None

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def activation(self, *shape, mean=0.0, scale=1.0):
        dtype = self.choice(DTYPES) if self.chance(self.untidiness / 3) else self.main_dtype
        return self.place((self.normal(*shape) * scale + mean).to(dtype))

    def weight(self, *shape, scale=1.0):
        return self.parameter(self.normal(*shape) * scale)

    def rates(self, *shape):
        return self.parameter(-(self.normal(*shape) - 0.5).exp())

    def parameter(self, values):
        is_narrow = self.chance(self.untidiness) and not values.is_complex()
        return self.place(values.to(self.choice(DTYPES)) if is_narrow else values)

    def indices(self, values, *shape):
        tensor = torch.tensor(values, dtype=self.choice([torch.int32, torch.int64]))
        return self.place(tensor.view(shape) if shape else tensor)

    def flags(self, count):
        return self.place(torch.tensor([self.chance() for _ in range(count)], dtype=torch.bool))

    def place(self, values):
        """``values`` on the device, as a view of a parent that is otherwise NaN, or -77."""
        order = list(range(values.ndim))
        steps, margins = [1] * values.ndim, [(0, 0)] * values.ndim
        if values.ndim > 2 and self.chance(0.3):
            order[-2:] = order[:-3:-1]
        if self.chance(self.untidiness):
            self.shuffle(order)
            steps = [self.choice([1, 1, 1, 2]) for _ in order]
            margins = [self.choice([(0, 0), (0, 0), (1, 0), (1, 2)]) for _ in order]
        elif self.chance(0.2):
            margins[-1] = (8, 8)
        stored = values.permute(order)
        sizes = [n * step + sum(m) for n, step, m in zip(stored.shape, steps, margins, strict=True)]
        filler = math.nan if values.is_floating_point() or values.is_complex() else -77
        parent = torch.full(sizes, filler, dtype=values.dtype)
        cuts = zip(stored.shape, steps, margins, strict=True)
        window = tuple(slice(start, start + n * step, step) for n, step, (start, _) in cuts)
        parent[window] = stored
        return parent.to(self.device)[window].permute(sorted(order, key=order.__getitem__))

    def lengths(self, total):
        """Some lengths, perhaps 0, that add up to ``total``."""
        cuts = sorted(self.randint(0, total) for _ in range(self.randint(0, 3)))
        return [end - start for start, end in itertools.pairwise([0, *cuts, total])]

    def offsets(self, batch, seqlen):
        """Offsets that cross no row, as a list. They may end early."""
        lengths = [length for _ in range(batch) for length in self.lengths(seqlen)]
        if self.chance(0.3):
            lengths = lengths[:-1]
        return list(itertools.accumulate(lengths, initial=0))

    def ids(self, batch, seqlen):
        """Runs of ids, some of which are padding or come back."""
        runs = [length for _ in range(batch) for length in self.lengths(seqlen)]
        ids = [id for length in runs for id in [self.randint(-1, 3)] * length]
        return self.indices(ids, batch, seqlen)

    def slots(self, count, pool, padding=(-1,)):
        """Distinct slots above 0, among which some are ``padding`` or outside the pool."""
        slots = self.sample(range(1, pool), count)
        outside = [*padding, pool, -9, 2**31 - 1]
        return [self.choice(outside) if self.chance(0.15) else slot for slot in slots]
