"""Unusual tensors, in every argument of every operator: a right answer or a clear error."""

import math

import numpy as np
import pytest
import torch

from tests.support.calls import CALLS, DECODING, TRAINING, assert_same_outcome, tensors_of
from tests.support.tensors import with_gradients

pytestmark = pytest.mark.large
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
WRITING = {name: call for name, call in DECODING.items() if call.updated}
writing_calls = pytest.mark.parametrize("call", WRITING.values(), ids=WRITING)


def floats_in(arguments):
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    return [n for n, tensor in tensors.items() if tensor.is_floating_point() or tensor.is_complex()]


def lazily_negated(tensor):
    if tensor.is_complex():
        return tensor.conj().resolve_conj().conj()
    return torch.complex(tensor, -tensor).conj().imag


class Subclass(torch.Tensor):
    pass


@every_call
@pytest.mark.parametrize(
    "disguise",
    [lazily_negated, lambda tensor: tensor.clone().as_subclass(Subclass)],
    ids=["negative bit", "subclass"],
)
def test_views_that_only_torch_can_read(device, call, disguise):
    arguments = call.arguments(device)
    wanted = call.outcome(arguments)
    for name in floats_in(arguments):
        hidden = disguise(arguments[name].detach()).requires_grad_(call.trains)
        assert_same_outcome(call.outcome(arguments | {name: hidden}), wanted)


@writing_calls
def test_a_negated_view_cannot_be_updated(device, call):
    arguments = call.arguments(device)
    for name in call.updated:
        with pytest.raises(ValueError, match="must hold its own values"):
            call.function(**arguments | {name: lazily_negated(arguments[name])})


@every_call
def test_expanded_views(device, call):
    arguments = call.arguments(device)
    for name in set(floats_in(arguments)) - set(call.updated):
        expanded = arguments[name].detach()[:1].expand_as(arguments[name])
        views, copies = (
            with_gradients(arguments | {name: value}, call.trains)
            for value in (expanded, expanded.clone())
        )
        assert_same_outcome(call.outcome(views), call.outcome(copies))


@writing_calls
def test_an_updated_tensor_may_overlap_neither_itself_nor_an_input(device, call):
    arguments = call.arguments(device)
    other = next(name for name in floats_in(arguments) if name not in call.updated)
    for name in call.updated:
        tensor = arguments[name]
        with pytest.raises(ValueError, match="overlap itself"):
            call.function(**arguments | {name: tensor[..., :1].expand_as(tensor)})
        memory = torch.ones(tensor.numel() + arguments[other].numel(), device=device)
        shared = {
            name: memory[: tensor.numel()].view(tensor.shape),
            other: memory[tensor.numel() - 1 : -1].view(arguments[other].shape),
        }
        with pytest.raises(ValueError, match="must have its own memory"):
            call.function(**arguments | shared)
        assert (memory == 1).all()


@writing_calls
def test_autograd_notices_an_update_of_what_it_saved(device, call):
    arguments = call.arguments(device)
    product = torch.ones((), device=device, requires_grad=True) * arguments[call.updated[-1]]
    call.function(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def freed(tensor, kept):
    view = torch.stack([tensor.detach()] * 2)[1]
    view.untyped_storage().resize_(int(view.nbytes * kept))
    return view


# torch's own operators crash on freed storage, so the tensors that reach one are left out.
THROUGH_TORCH = ("xz", "zxbcdt", "proj")


@every_call
@pytest.mark.parametrize("kept", [0, 1.5], ids=["freed", "shrunk"])
def test_freed_storage_is_refused(device, call, kept):
    if kept and device.type != "cpu":
        pytest.skip("on a GPU only storage that is wholly freed is noticed")
    arguments = with_gradients(call.arguments(device), False)
    for name in floats_in(arguments):
        if not any(part in name for part in THROUGH_TORCH):
            with pytest.raises((TypeError, ValueError, RuntimeError), match="storage"):
                call.function(**arguments | {name: freed(arguments[name], kept)})


@every_call
@pytest.mark.parametrize("other", ["meta", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_one_tensor_on_another_device_is_refused(device, call, other):
    arguments = with_gradients(call.arguments(device), False)
    for name in floats_in(arguments):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=r"device|must be on"):
            call.function(**arguments | {name: arguments[name].to(other)})


@pytest.mark.parametrize("name", [n for n in TRAINING if not n.endswith("packed")])
def test_nan_stays_in_its_row(device, name):
    call = TRAINING[name]
    arguments = call.arguments(device, batch=3)
    clean = call.outcome(arguments)
    next(iter(arguments.values())).detach()[1] = math.nan
    spoiled = call.outcome(arguments)
    assert spoiled[0][1].isnan().all()
    for ours, wanted in zip(spoiled, clean, strict=True):
        if ours.ndim > 2 and len(ours) == 3:
            assert torch.equal(ours[::2], wanted[::2])


ON_ARRAYS = {n: c for n, c in CALLS.items() if n != "mamba-inner" and not n.startswith("served")}


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def as_arrays(arguments, layout):
    return {n: layout(v.numpy()) if torch.is_tensor(v) else v for n, v in arguments.items()}


@pytest.mark.parametrize("call", ON_ARRAYS.values(), ids=ON_ARRAYS)
@pytest.mark.parametrize("layout", [reversed_in_memory, read_only, np.asfortranarray])
def test_numpy_arrays(call, layout):
    arguments = with_gradients(call.arguments("cpu"), False)
    wanted, arrays = call.outcome(arguments), as_arrays(arguments, layout)
    if layout is read_only and call.updated:
        with pytest.raises(ValueError, match=f"{call.updated[0]} must be writable"):
            call.function(**arrays)
        return
    found = [*tensors_of(call.function(**arrays)), *(arrays[name] for name in call.updated)]
    assert_same_outcome([torch.from_numpy(array.copy()) for array in found], wanted)


@pytest.mark.parametrize("call", ON_ARRAYS.values(), ids=ON_ARRAYS)
@pytest.mark.parametrize(
    ("layout", "message"),
    [(unaligned, "aligned"), (lambda a: a.astype(a.dtype.newbyteorder()), "byte order|>f4")],
    ids=["unaligned", "byte-swapped"],
)
def test_numpy_arrays_that_the_processor_cannot_load(call, layout, message):
    arguments = with_gradients(call.arguments("cpu"), False)
    with pytest.raises((TypeError, ValueError), match=message):
        call.function(**as_arrays(arguments, layout))
