"""Derivatives that we do not compute raise an error, instead of counting as zero."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from anymamba._vmap import call_for_each


class Function(torch.autograd.Function):
    """The base of our autograd functions, which keeps ``forward(ctx, ...)`` usable under vmap."""

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            return call_for_each(cls.apply, arguments)
        return super().apply(*arguments)


class _Refuse(Function):
    @staticmethod
    def forward(ctx: Any, message: str, result: torch.Tensor, *inputs: Any) -> torch.Tensor:
        ctx.message = message
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(ctx.message)


def refuse_backward(caller: str, result: torch.Tensor, *inputs: Any) -> torch.Tensor:
    """``result``, tied to ``inputs`` so that a backward pass through it raises."""
    if torch.compiler.is_compiling():
        # The compiler traces backward ahead of time, and would raise whether it runs or not.
        return result
    message = f"{caller} has no gradient: train on whole sequences, and decode under no_grad()"
    return _Refuse.apply(message, result, *inputs)


def first_order(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Decorate an autograd function's ``backward`` so that differentiating it again raises.

    torch's ``once_differentiable`` misses the case where only the saved inputs need a gradient.
    It runs without autocast, so that what it computes again has the dtypes of the forward pass.
    """

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if not torch.compiler.is_compiling() and torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                return wrapper(ctx, *gradients)
        if not torch.is_grad_enabled():
            return backward(ctx, *gradients)
        sources = (*gradients, *ctx.saved_tensors)
        with torch.no_grad():
            results = backward(ctx, *gradients)
        message = "anymamba's operators have first derivatives only, and a second was asked for"
        return tuple(r if r is None else _Refuse.apply(message, r, *sources) for r in results)

    return wrapper
