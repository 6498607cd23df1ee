"""What must hold for one seed's call.

A valid call matches float64. One with a spoiled argument raises an error that names the function,
unless it is still valid. One with wild indices returns. None writes outside what it updates.
"""

import math

import torch

from anymamba import _core
from tests.fuzz.draw import Draw
from tests.fuzz.operators import OPERATORS
from tests.fuzz.serving import SERVING
from tests.support.calls import tensors_of
from tests.support.tensors import exact, with_gradients

KINDS = OPERATORS + SERVING
# For one stage's results and gradients. These tests look for wrong terms among a handful of values,
# which may cancel; those in tests/ops hold the rounding to tighter limits.
_LIMITS = {torch.float16: (1e-3, 2e-3), torch.bfloat16: (8e-3, 1.6e-2)}
_FLOAT32 = (1e-5, 1e-4)


def check(seed, device):
    """Returns what became of the call, or raises."""
    # Unforced, scans this small would mostly take the lean kernels.
    _core.prefer_lean_scan([None, False, True][seed // len(KINDS) % 3])
    try:
        return _check(seed, device)
    finally:
        _core.prefer_lean_scan(None)


def _check(seed, device):
    draw = Draw(seed, device)
    case = KINDS[seed % len(KINDS)](draw)
    tensors = {name: value for name, value in case.arguments.items() if torch.is_tensor(value)}
    indices = [name for name, value in tensors.items() if value.dtype in (torch.int32, torch.int64)]
    kind = draw.choices(["valid", "spoiled", "wild"], [8, 1, 1 if indices else 0])[0]
    before = {name: _memory(tensor).clone() for name, tensor in tensors.items()}
    old_values = {name: tensors[name].clone() for name in case.updated}
    arguments = with_gradients(case.arguments, case.trains and draw.chance(0.6))

    if kind == "valid":
        _compare(case, arguments, draw)
    elif kind == "wild":
        name = draw.choice(indices)
        wild = [_wild_index(draw) for _ in range(tensors[name].numel())]
        _run(case, arguments | {name: draw.indices(wild, *tensors[name].shape)}, draw)
    else:
        name = draw.choice(list(tensors))
        try:
            _run(case, arguments | {name: _spoiled(arguments[name], draw)}, draw)
            # It may be another call now, which updates other tensors.
            return "spoiled, but still valid"
        except (TypeError, ValueError) as error:
            assert f"{case.function.__name__}: " in str(error), f"unclear: {error!r}"
            kind, old_values = "refused", {}
    for name, values in old_values.items():
        tensors[name].copy_(values)
    for name, tensor in tensors.items():
        assert torch.equal(_memory(tensor), before[name]), f"{name} or its surroundings changed"
    return kind


def _memory(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _wild_index(draw):
    return draw.choice([draw.randint(-3, 9), draw.randint(0, 400), 2**31 - 1, -(2**31)])


def _spoiled(tensor, draw):
    axis = draw.randrange(tensor.ndim)
    return draw.choice(
        [
            lambda: torch.cat([tensor, tensor.narrow(axis, 0, min(1, tensor.shape[axis]))], axis),
            lambda: tensor.narrow(axis, 0, tensor.shape[axis] // 2),
            lambda: tensor.unsqueeze(axis),
            lambda: tensor.sum(axis),
            lambda: tensor.detach().real.double(),
            lambda: tensor.detach().real.to(torch.int16),
            tensor.tolist,
            lambda: None,
        ]
    )()


def _leaves(arguments):
    return {n: value for n, value in arguments.items() if getattr(value, "requires_grad", False)}


def _run(case, arguments, draw):
    """The results, the gradients that arrive on them, and the gradients of the arguments."""
    results, leaves = tensors_of(case.function(**arguments)), _leaves(arguments)
    if not leaves:
        return results, [], []
    arriving = [draw.place(draw.normal(*result.shape).to(result.dtype)) for result in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), arriving, allow_unused=True)
    return results, arriving, gradients


def _compare(case, arguments, draw):
    wide = {name: exact(value) for name, value in arguments.items()}
    dtypes = [arguments[name].dtype for name in case.rounds_to if arguments[name] is not None]

    def limit(tensor, is_gradient=False):
        limits = (_LIMITS.get(dtype, _FLOAT32)[is_gradient] for dtype in (tensor.dtype, *dtypes))
        return case.stages * max(limits)

    results, arriving, gradients = _run(case, arguments, draw)
    expected = tensors_of(case.reference(**wide))
    for index, pair in enumerate(zip(results, expected, strict=True)):
        _assert_close(*pair, f"result {index}", limit(pair[0]))
    for name in case.updated:
        _assert_close(arguments[name], wide[name], name, limit(arguments[name]))
    if arriving:
        loss = sum(
            (e * exact(a).conj()).real.sum() for e, a in zip(expected, arriving, strict=True)
        )
        leaves = _leaves(wide)
        wanted = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        for name, *pair in zip(leaves, gradients, wanted, strict=True):
            # A gradient with fewer values than the result sums many terms into each.
            _assert_close(*pair, f"d{name}", limit(arguments[name], True), results[0].numel())


def _assert_close(actual, expected, name, limit, terms=0):
    assert actual is not None, f"{name} is missing"
    assert actual.shape == expected.shape, f"{name}: shape {actual.shape}, not {expected.shape}"
    specified = ~expected.isnan()
    ours, expected = exact(actual).detach()[specified], expected.detach()[specified]
    scale = float(expected.norm()) + math.sqrt(max(expected.numel(), terms, 4))
    error = float((ours - expected).norm())
    assert error <= limit * scale, f"{name}: error {error / scale:.3g}, limit {limit:.3g}"
