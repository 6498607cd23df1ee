"""``torch.vmap`` for the operators: one call for each mapped element."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._functorch import TransformType, _add_batch_dim, _unwrap_batched
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter


def _innermost_map() -> Any:
    transform = retrieve_current_functorch_interpreter()
    if transform.key() != TransformType.Vmap:
        raise RuntimeError(
            "of torch.func's transforms, anymamba's operators support vmap alone, got "
            f"{transform.key().name.lower()}: use backward() or torch.autograd.grad()"
        )
    return transform


def is_mapped(value: Any) -> bool:
    """Whether ``value`` differs between the elements of the innermost map."""
    return _unwrapped(value, _innermost_map().level())[1] is not None


def _unwrapped(value: Any, level: int) -> tuple[Any, int | None]:
    return _unwrap_batched(value, level) if isinstance(value, torch.Tensor) else (value, None)


def call_for_each(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call ``function`` below the innermost map, and map its tensor, tuple or None result."""
    transform = _innermost_map()
    level, size = transform.level(), transform.batch_size()
    pairs = [_unwrapped(argument, level) for argument in arguments]
    with transform.lower():
        if all(axis is None for _, axis in pairs):
            return function(*arguments)
        results = [
            function(*(value if axis is None else value.select(axis, i) for value, axis in pairs))
            for i in range(size)
        ]
        if not results:
            raise ValueError("anymamba's operators cannot be mapped over an axis of size 0")
        is_tuple = isinstance(results[0], tuple)
        columns = zip(*results, strict=True) if is_tuple else [results]
        stacks = [None if column[0] is None else torch.stack(column) for column in columns]
    mapped = tuple(None if stack is None else _add_batch_dim(stack, 0, level) for stack in stacks)
    return mapped if is_tuple else mapped[0]
