"""One call of an operator: running it, timing it and holding it against float64."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]

# Relative L2 error of (results, gradients). The 16-bit limits leave room for the rounding of a
# handful of values; a wrong lane or a missed token costs ten times more.
_LIMITS = {
    torch.float32: (1e-5, 1e-4),
    torch.float16: (1e-3, 2e-3),
    torch.bfloat16: (8e-3, 1.6e-2),
}


@dataclasses.dataclass(frozen=True)
class Error:
    tensor: str
    size: float
    limit: float

    @property
    def is_allowed(self) -> bool:
        return self.size <= self.limit

    def __str__(self) -> str:
        return f"error {self.size:.1e} in {self.tensor} (limit {self.limit:.1e})"


@dataclasses.dataclass(frozen=True)
class Call:
    function: Function
    reference: Function
    """The same in plain torch."""
    shape: str
    arguments: dict[str, Any]
    """The first one's dtype sets the precision that is expected."""
    updated: tuple[str, ...] = ()
    """The arguments that the call writes."""

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.arguments.values())).dtype

    @property
    def leaves(self) -> list[str]:
        """The arguments that get a gradient."""
        return [name for name, x in self.arguments.items() if getattr(x, "requires_grad", False)]

    def worst_error(self, reference_device: torch.device) -> Error:
        """Of the results, updated arguments and gradients, the one nearest its limit or past it."""
        wide = {name: _widened(x, reference_device) for name, x in self.arguments.items()}
        ours, exact = _as_tuple(self.function(**self.arguments)), _as_tuple(self.reference(**wide))
        limit, gradient_limit = _LIMITS[self.dtype]
        errors = [
            Error(f"result {index}", _relative_error(*pair), limit)
            for index, pair in enumerate(zip(ours, exact, strict=True))
        ]
        errors += [
            Error(name, _relative_error(self.arguments[name], wide[name]), limit)
            for name in self.updated
        ]
        if self.leaves:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in ours]
            pairs = zip(
                self._gradients(ours, self.arguments, seeds),
                self._gradients(exact, wide, seeds),
                strict=True,
            )
            errors += [
                Error(f"d{name}", _relative_error(*pair), gradient_limit)
                for name, pair in zip(self.leaves, pairs, strict=True)
            ]
        return max(errors, key=lambda error: error.size / error.limit)

    def _gradients(
        self, results: tuple[Tensor, ...], arguments: dict[str, Any], seeds: list[Tensor]
    ) -> tuple[Tensor, ...]:
        seeds = [seed.to(result) for seed, result in zip(seeds, results, strict=True)]
        return torch.autograd.grad(results, [arguments[name] for name in self.leaves], seeds)

    def seconds(
        self, function: Function, backward: bool, synchronize: Callable[[], None], budget: float
    ) -> float:
        """The median wall time of an eager call of ``function``, after one to warm up.

        Calls are timed in runs of a tenth of ``budget``, with one wait for the GPU after each.
        """
        with torch.set_grad_enabled(backward):
            seeds = [torch.randn_like(x) for x in _as_tuple(function(**self.arguments))]

            def timed(count: int) -> float:
                synchronize()
                start = time.perf_counter()
                for _ in range(count):
                    results = function(**self.arguments)
                    if backward:
                        self._gradients(_as_tuple(results), self.arguments, seeds)
                synchronize()
                return (time.perf_counter() - start) / count

            once = timed(1)
            count = math.ceil(budget / 10 / once)
            runs = max(1, min(9, int(budget / (count * once))))
            return statistics.median(timed(count) for _ in range(runs))


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _widened(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    wide = value.detach().to(device, torch.complex128 if value.is_complex() else dtype, copy=True)
    return wide.requires_grad_(value.requires_grad)


def _relative_error(actual: Tensor, exact: Tensor) -> float:
    """Infinite for a wrong shape or a NaN."""
    if actual.shape != exact.shape:
        return math.inf
    exact = exact.detach()
    error = float((actual.detach().to(exact.device).to(exact.dtype) - exact).norm())
    return math.inf if math.isnan(error) else error / (float(exact.norm()) or 1.0)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
