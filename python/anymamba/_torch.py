"""The Rust operators as torch operators, for compilation, tracing and tensor subclasses.

Each is registered as ``anymamba::<name>``, from the parameter list that Rust declares. It returns
nothing and mutates its outputs, so its fake version only compares devices. Bit ``i`` of its
``paired`` says that argument ``i`` is complex, and comes as pairs of floats.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from anymamba import _core
from anymamba._native import launch
from anymamba._vmap import call_for_each, is_mapped

_LIBRARY = torch.library.Library("anymamba", "DEF")


def _schema(name: str, parameters: list[tuple[str, str, bool]]) -> str:
    fields = ["str caller", "int paired"]
    for position, (parameter, kind, optional) in enumerate(parameters):
        types = {"in": "Tensor", "out": f"Tensor(a{position}!)", "int": "SymInt"}
        fields.append(f"{types.get(kind, kind)}{'?' if optional else ''} {parameter}")
    return f"{name}({', '.join(fields)}) -> ()"


class _Untrainable(torch.autograd.Function):
    """Marks an output, so that a backward pass through it raises."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("an exported anymamba operator has no gradient: train the module itself")


def _register(name: str, parameters: list[tuple[str, str, bool]]) -> Callable[..., None]:
    def run(caller: str, paired: int, *arguments: Any) -> None:
        if paired:
            numbered = enumerate(arguments)
            arguments = tuple(
                torch.view_as_complex(v) if paired >> i & 1 else v for i, v in numbered
            )
        _core.run(name, caller, arguments, True)
        # Our autograd functions call with recording off. An exported program has lost them.
        if torch.is_grad_enabled() and name.endswith("_forward"):
            trained = [value for value in arguments if getattr(value, "requires_grad", False)]
            for _, tensor in _written(name, arguments) if trained else ():
                _Untrainable.apply(tensor, *trained)

    def fake(caller: str, paired: int, *arguments: Any) -> None:
        # One meta tensor among real ones leads here too, and nothing would be computed.
        device = arguments[0].device
        for (parameter, _, _), value in zip(parameters, arguments, strict=False):
            if isinstance(value, torch.Tensor) and value.device != device:
                expected = f"be on {device}, as {parameters[0][0]} is"
                raise ValueError(f"{caller}: {parameter} must {expected}, got {value.device}")

    _LIBRARY.define(_schema(name, parameters), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"anymamba::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.anymamba, name).default


_PARAMETERS = dict(_core.operators())
_OPERATORS = {name: _register(name, parameters) for name, parameters in _PARAMETERS.items()}


def is_observed() -> bool:
    """Whether something records or redirects torch calls, and would miss a direct one."""
    return torch.compiler.is_compiling() or _core.is_observed()


def _written(operator: str, arguments: tuple[Any, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    for (name, kind, _), value in zip(_PARAMETERS[operator], arguments, strict=False):
        if kind == "out" and isinstance(value, torch.Tensor):
            yield name, value


def _launch_for_each(operator: str, caller: str, arguments: tuple[Any, ...]) -> None:
    """Under vmap. Each element of the map needs its own copy of whatever is written."""
    if any(map(is_mapped, arguments)):
        for name, tensor in _written(operator, arguments):
            if not is_mapped(tensor):
                raise ValueError(
                    f"{caller}: under vmap, the input and each tensor that is updated in place "
                    f"must be mapped, got an unmapped {name}"
                )
    call_for_each(lambda *values: launch(operator, caller, *values), arguments)


def _launch_compiled(operator: str, caller: str, arguments: tuple[Any, ...]) -> None:
    """Inductor cannot lower a mutating operator that has a complex argument, so it sees none."""
    values, paired, written = list(arguments), 0, []
    for i, value in enumerate(arguments):
        if isinstance(value, torch.Tensor) and value.dtype == torch.complex64:
            paired |= 1 << i
            if _PARAMETERS[operator][i][1] == "out":
                values[i] = torch.view_as_real(value).clone()
                written.append(i)
            else:
                values[i] = torch.view_as_real(value.resolve_conj())
    _OPERATORS[operator](caller, paired, *values)
    for i in written:
        # No call here or above may return the output itself, as `copy_` and `resolve_conj` do:
        # Dynamo would take that for a second result, and lose the first one's gradient.
        arguments[i][...] = torch.view_as_complex(values[i])


def dispatch(operator: str, caller: str, arguments: tuple[Any, ...]) -> None:
    """Make a call that Rust cannot take directly."""
    if not is_observed():
        # torch resolves such a view for reading, but fails to write one back.
        for name, tensor in _written(operator, arguments):
            if tensor.is_neg() or tensor.is_conj():
                got = "a lazily negated or conjugated view"
                raise ValueError(f"{caller}: {name} must hold its own values, got {got}")
    elif torch.compiler.is_compiling():
        return _launch_compiled(operator, caller, arguments)
    elif torch._C._are_functorch_transforms_active():
        return _launch_for_each(operator, caller, arguments)
    _OPERATORS[operator](caller, 0, *arguments)
