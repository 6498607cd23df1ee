"""The Rust operators as torch operators, for compilation, tracing and tensor subclasses.

Each is registered as ``anymamba::<name>``, from the parameter list that Rust declares. It returns
nothing and mutates its outputs, so its fake version has nothing to do.
"""

from collections.abc import Callable
from typing import Any

import torch

from anymamba import _core

_LIBRARY = torch.library.Library("anymamba", "DEF")


def _schema(name: str, parameters: list[tuple[str, str, bool]]) -> str:
    fields = ["str caller"]
    for position, (parameter, kind, optional) in enumerate(parameters):
        types = {"in": "Tensor", "out": f"Tensor(a{position}!)", "int": "SymInt"}
        fields.append(f"{types.get(kind, kind)}{'?' if optional else ''} {parameter}")
    return f"{name}({', '.join(fields)}) -> ()"


def _register(name: str, parameters: list[tuple[str, str, bool]]) -> Callable[..., None]:
    def run(caller: str, *arguments: Any) -> None:
        _core.run(name, caller, arguments, True)

    _LIBRARY.define(_schema(name, parameters), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anymamba::{name}", lambda *arguments: None, lib=_LIBRARY)
    return getattr(torch.ops.anymamba, name).default


_OPERATORS = {name: _register(name, parameters) for name, parameters in _core.operators()}


def _is_observed() -> bool:
    """Whether something records or redirects torch calls, and would miss a direct one."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def launch(operator: str, caller: str, arguments: tuple[Any, ...]) -> None:
    """Call Rust directly when nothing needs the dispatcher, which costs several microseconds."""
    if _is_observed() or not _core.run(operator, caller, arguments, False):
        _OPERATORS[operator](caller, *arguments)
