"""What the operators do to torch tensors and NumPy arrays alike, without importing torch first."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy import ndarray

if TYPE_CHECKING:
    import torch

    # Any in the union: the two kinds share most methods, and a result has its input's kind.
    Array: TypeAlias = torch.Tensor | Any
else:
    Array = Any


def attribute(value: Any, name: str, default: Any = None) -> Any:
    """``getattr`` with a default, which torch 2.4's compiler cannot trace on a tensor."""
    try:
        return getattr(value, name)
    except AttributeError:
        return default


def shape_of(caller: str, name: str, array: Array, axes: str, *ranks: int) -> tuple[int, ...]:
    """The shape of an argument that outputs are sized from, which must have one of ``ranks``.

    ``axes`` describes it, as in ``"(batch, dim, seqlen)"``. Rust checks everything else.
    """
    shape = attribute(array, "shape")
    if shape is None:
        raise _not_an_array(caller, name, array)
    if len(shape) not in ranks:
        raise ValueError(f"{caller}: {name} must have shape {axes}, got {tuple(shape)}")
    return shape


def empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    """A row-major array of ``like``'s kind and device.

    ``dtype`` is a dtype of that kind or a name such as ``"float32"``; the default is ``like``'s.
    """
    if isinstance(like, ndarray):
        return np.empty(shape, like.dtype if dtype is None else dtype)
    # By keyword, torch takes half the time to read a size.
    if dtype is None:
        return like.new_empty(size=shape)
    if isinstance(dtype, str):
        import torch

        dtype = getattr(torch, dtype)
    return like.new_empty(size=shape, dtype=dtype)


def empty_like(array: Array) -> Array:
    """A dense array with the shape and dtype of ``array``, and its order of axes in memory."""
    if isinstance(array, ndarray):
        return np.empty_like(array)
    import torch

    return torch.empty_like(array)


def wants_gradient(*arrays: Array | None) -> bool:
    """Whether the call must go through an autograd function.

    It must if one of ``arrays`` requires a gradient, and under vmap or forward-mode
    differentiation, which those functions serve or refuse.
    """
    if isinstance(arrays[0], ndarray) and "torch" not in sys.modules:
        return False
    import torch

    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and isinstance(array, torch.Tensor) and array.requires_grad:
                return True
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _not_an_array(caller: str, name: str, value: Any) -> TypeError:
    got = type(value).__name__
    return TypeError(f"{caller}: {name} must be a torch tensor or a NumPy array, got {got}")


def empty_dense(caller: str, name: str, array: Array, dtype: Any = None) -> Array:
    """``empty`` with the shape of the argument ``name``, which has not been checked yet."""
    shape = attribute(array, "shape")
    if shape is None:
        raise _not_an_array(caller, name, array)
    return empty(array, shape, dtype)


def cast(array: Array, dtype: Any) -> Array:
    """``array`` in ``dtype``, which is as for ``empty``. It is not copied if it has that dtype."""
    if isinstance(array, ndarray):
        return array.astype(dtype, copy=False)
    import torch

    return array.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def expect_shape(
    caller: str, name: str, array: Array, like: Array, shape: Sequence[int] | None
) -> Array:
    """Check the dtype, shape and device (``like``'s) of an argument that Python computes with."""
    if attribute(array, "shape") is None:
        raise _not_an_array(caller, name, array)
    if str(array.dtype).rpartition(".")[2] not in ("float32", "float16", "bfloat16"):
        raise TypeError(f"{caller}: {name} must be float32, float16 or bfloat16, got {array.dtype}")
    if shape is not None and tuple(array.shape) != tuple(shape):
        got = tuple(array.shape)
        raise ValueError(f"{caller}: {name} must have shape {tuple(shape)}, got {got}")
    expect_beside(caller, name, array, like)
    return array


def expect_beside(caller: str, name: str, array: Array, like: Array) -> None:
    """Require ``array`` on ``like``'s device: torch's products let a meta tensor pass."""
    place, expected = (attribute(each, "device", "cpu") for each in (array, like))
    if place != expected:
        raise ValueError(f"{caller}: {name} must be on {expected!r}, got {place!r}")


def as_rows(caller: str, like: Array, **arrays: Array | None) -> list[Any]:
    """Each of ``arrays``, which must have ``like``'s shape, as a matrix of its last axis."""
    shape = like.shape
    rows = math.prod(shape[:-1])
    return [
        None if a is None else expect_shape(caller, name, a, like, shape).reshape(rows, shape[-1])
        for name, a in arrays.items()
    ]


def product_dtype(tensor: "torch.Tensor", default: "torch.dtype") -> "torch.dtype":
    """The dtype of a matrix product on ``tensor``'s device: autocast's, or else ``default``."""
    import torch

    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return default
