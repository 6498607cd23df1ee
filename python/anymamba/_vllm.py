"""The vLLM plugin. With ``ANYMAMBA_VLLM=1`` it puts ``anymamba.serving`` under vLLM's layers.

vLLM loads it in every process, so without that variable it imports nothing heavy.
"""

import ast
import functools
import importlib
import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from anymamba._vllm_cpu import mend_mamba1

Function = Callable[..., Any]

_OPS = "vllm.model_executor.layers.mamba.ops"
_RELEASES = ("0.32", "0.33", "0.34", "0.35")
_HOMES = [
    ("causal_conv1d", "causal_conv1d_fn"),
    ("causal_conv1d", "causal_conv1d_update"),
    ("mamba_ssm", "selective_scan_fn"),
    ("mamba_ssm", "selective_state_update"),
    ("ssu_dispatch", "selective_state_update"),
    ("ssd_combined", "mamba_chunk_scan_combined_varlen"),
]
# What the convolutions of 0.32 take after `null_block_id`, to keep a state for every block.
_BLOCKS = ["block_idx_last_scheduled_token", "initial_state_idx"]
_BLOCK_PARAMETERS = {
    "causal_conv1d_fn": [
        *("block_idx_first_scheduled_token", *_BLOCKS),
        *("num_computed_tokens", "block_size_to_align"),
    ],
    "causal_conv1d_update": _BLOCKS,
}

_logger = logging.getLogger("vllm.plugins.anymamba")


def register() -> None:
    """The entry point. It may be called more than once."""
    if os.environ.get("ANYMAMBA_VLLM") == "1":
        _rebind(importlib.import_module("vllm"))


@functools.cache
def _rebind(vllm: ModuleType) -> None:
    from anymamba import __version__

    # All checks come first, so that a refusal leaves vLLM as it was.
    replacements = _replacements(vllm.__version__)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm.") and module is not None:
            for name, theirs, ours in replacements:
                if vars(module).get(name) is theirs:
                    setattr(module, name, ours)
    mend_mamba1()
    # vLLM sets up its logging after it loads plugins, and until then only warnings are printed.
    _logger.warning("anymamba %s runs the Mamba kernels of vLLM %s", __version__, vllm.__version__)


def _refusal(version: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"anymamba does not know vLLM {version}: {reason}. Use an unmodified vLLM "
        f"{_RELEASES[0]} to {_RELEASES[-1]}, upgrade anymamba, or unset ANYMAMBA_VLLM."
    )


def _replacements(version: str) -> list[tuple[str, Function, Function]]:
    """Each function's name, vLLM's function and ours."""
    from anymamba import serving

    release = ".".join(re.findall(r"\d+", version)[:2])
    if release not in _RELEASES:
        raise _refusal(version, "its kernels' signatures have not been checked")
    found = []
    for home, name in _HOMES:
        if (release, name) == ("0.35", "selective_scan_fn"):  # it dropped Mamba-1
            continue
        module = importlib.import_module(f"{_OPS}.{home}")
        ours = getattr(serving, name)
        expected = list(inspect.signature(ours).parameters)
        if home == "ssu_dispatch":
            expected = expected[: expected.index("is_blackwell") + 1]
            ours = _with_configured_rounding(ours, module)
        elif release == "0.32" and home == "ssd_combined":
            expected = expected[: expected.index("state_dtype") + 1]
        elif release == "0.32" and home == "causal_conv1d":
            at = expected.index("null_block_id") + 1
            expected[at:at] = _BLOCK_PARAMETERS[name]
            ours = _without_blocks(ours, getattr(module, name, ours), expected)
        if (declared := _declared_parameters(module, name)) != expected:
            raise _refusal(version, f"{home}.{name} takes {declared}, not {expected}")
        if getattr(module, "NULL_BLOCK_ID", 0) != 0:
            raise _refusal(version, "its null block is not 0")
        found.append((name, getattr(module, name), ours))
    return found


def _declared_parameters(module: ModuleType, name: str) -> list[str] | None:
    """From the source, since a CPU build binds the name to a function with other parameters."""
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    return None


def _with_configured_rounding(update: Function, dispatch: ModuleType) -> Function:
    """The layers leave it to this function to apply the engine's choice of rounding."""

    def selective_state_update(*arguments: Any, **options: Any) -> None:
        stochastic = dispatch.get_mamba_ssu_backend()._mamba_config.enable_stochastic_rounding
        update(*arguments, **options, enable_stochastic_rounding=stochastic)

    return selective_state_update


def _without_blocks(ours: Function, theirs: Function, parameters: list[str]) -> Function:
    """``ours`` under the ``parameters`` of 0.32. Calls that cache every block stay vLLM's."""

    def convolve(*arguments: Any, **options: Any) -> Any:
        given = dict(zip(parameters, arguments, strict=False), **options)
        if given.get("block_idx_last_scheduled_token") is not None:
            warnings.warn(
                "With --mamba-cache-mode all, vLLM 0.32 keeps its own convolution kernels.",
                stacklevel=1,
            )
            return theirs(*arguments, **options)
        for name in _BLOCK_PARAMETERS[ours.__name__]:
            given.pop(name, None)
        return ours(**given)

    return convolve
