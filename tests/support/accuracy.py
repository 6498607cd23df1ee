"""The accuracy that every back end must reach, as relative L2 error against float64.

Rounding a large result to bfloat16 costs 1.7e-3 by itself, and the limits are 2e-3 for outputs and
3e-3 for gradients. A handful of values can round much worse or better than that, so each check
measures the rounding of its own expected values and allows the arithmetic the remainder, in
quadrature. float16 has three more bits, and an eighth of the allowance.
"""

import functools
import math

import torch

from tests.support.tensors import exact, with_gradients

_BFLOAT16 = (math.sqrt(2e-3**2 - 1.7e-3**2), math.sqrt(3e-3**2 - 1.7e-3**2))
_ALLOWANCE = {
    torch.float32: (1e-5, 1e-4),
    torch.complex64: (1e-5, 1e-4),
    torch.bfloat16: _BFLOAT16,
    torch.float16: tuple(allowance / 8 for allowance in _BFLOAT16),
}


def assert_accurate(actual, expected, name="output", *, gradient=False, precision=None):
    """``precision`` is the inputs' dtype, for a wider result that narrow operands went into."""
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    expected = exact(expected).detach()
    norm = torch.linalg.vector_norm
    rounding = max(
        norm(expected.to(d) - expected) for d in (actual.dtype, precision or actual.dtype)
    )
    allowance = max(_ALLOWANCE[d][gradient] for d in (actual.dtype, precision or actual.dtype))
    limit = math.hypot(rounding, allowance * norm(expected))
    error = float(norm(exact(actual).detach() - expected))
    scale = float(norm(expected)) or 1.0
    assert error <= limit, f"{name}: error {error / scale:.3g}, limit {limit / scale:.3g}"


def assert_near(actual, expected, name="output", limit=1e-5):
    """Relative L2 error, for chains of operators, which round more than once."""
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    actual, expected = (x.detach().to("cpu", torch.float64) for x in (actual, expected))
    error, size = float((actual - expected).norm()), float(expected.norm())
    assert error <= limit * size, f"{name}: error {error:.3g} of {size:.3g}, limit {limit:.3g}"


def _as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def assert_matches_reference(function, reference, arguments, *, precision=None):
    """Call both with these keyword ``arguments``, the reference in float64, and compare every
    result and the gradient of every argument that requires one. Returns our results."""
    compare = functools.partial(assert_accurate, precision=precision)
    return _compare_with_reference(function, reference, arguments, compare)


def assert_chain_matches_reference(function, reference, arguments, dtype):
    """The same for a chain of operators, which rounds to the 16-bit ``dtype`` after each stage."""

    def compare(actual, expected, name, gradient=False):
        assert_near(actual, expected, name, torch.finfo(dtype).eps * (4 if gradient else 2))

    return _compare_with_reference(function, reference, arguments, compare)


def _compare_with_reference(function, reference, arguments, compare):
    wide = {name: exact(value) for name, value in arguments.items()}
    results, expected = _as_tuple(function(**arguments)), _as_tuple(reference(**wide))
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        compare(result, wanted, f"result {index}")

    names = [name for name, value in arguments.items() if getattr(value, "requires_grad", False)]
    if names:
        seeds = [torch.randn(r.shape, dtype=r.dtype).to(r.device) for r in results]
        ours = torch.autograd.grad(results, [arguments[name] for name in names], seeds)
        loss = sum((e * exact(s).conj()).real.sum() for e, s in zip(expected, seeds, strict=True))
        theirs = torch.autograd.grad(loss, [wide[name] for name in names], materialize_grads=True)
        for name, got, wanted in zip(names, ours, theirs, strict=True):
            compare(got, wanted, f"d{name}", gradient=True)
    return results


def differentiate(function, arguments, seed=0):
    """Every result, then every gradient, for arriving gradients that depend only on ``seed``."""
    arguments = with_gradients(arguments)
    results = _as_tuple(function(**arguments))
    generator = torch.Generator().manual_seed(seed)
    arriving = [torch.randn(r.shape, generator=generator).to(r) for r in results]
    leaves = {n: v for n, v in arguments.items() if getattr(v, "requires_grad", False)}
    gradients = torch.autograd.grad(results, list(leaves.values()), arriving)
    named = {f"result {index}": result.detach() for index, result in enumerate(results)}
    return named | {f"d{name}": grad for name, grad in zip(leaves, gradients, strict=True)}
