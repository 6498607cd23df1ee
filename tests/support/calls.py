"""One small, typical call of every public operator, for the tests that hold for them all."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import anymamba
from anymamba import serving
from tests.support import conv
from tests.support.accuracy import assert_accurate
from tests.support.mamba_inner import inner_inputs
from tests.support.scan import scan_inputs, tokens_as
from tests.support.split_conv_scan import mixer_inputs
from tests.support.ssd import ssd_inputs
from tests.support.state_update import step_inputs
from tests.support.tensors import packing, with_gradients


class Call(NamedTuple):
    function: Callable
    make: Callable
    """Keyword arguments, from a device, a batch size and a length."""
    updated: tuple = ()
    """The arguments that it writes."""
    trains: bool = False

    def arguments(self, device, batch=2, seqlen=40):
        return with_gradients(self.make(device, batch, seqlen), self.trains)

    def outcome(self, arguments, function=None):
        """The results, updated arguments and gradients of a call on copies of what it writes."""
        arguments = arguments | {name: arguments[name].clone() for name in self.updated}
        results = tensors_of((function or self.function)(**arguments))
        found = [*results, *(arguments[name] for name in self.updated)]
        leaves = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
        if leaves:
            loss = sum(result.abs().square().sum() for result in results)
            found += torch.autograd.grad(loss, leaves)
        return [tensor.detach() for tensor in found]


def tensors_of(result):
    results = result if isinstance(result, (tuple, list)) else [result]
    return [tensor for tensor in results if tensor is not None]


def assert_same_outcome(actual, expected):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert pair[0].dtype == pair[1].dtype
        assert_accurate(*pair, f"tensor {index}")


def _conv(order):
    return lambda device, batch, seqlen: conv.inputs(
        device, (batch, 12, seqlen), order=order, states=batch
    )


def _conv_update(device, batch, _):
    x, state = (torch.randn(batch, 12, *rest, device=device) for rest in ((), (4,)))
    return {"x": x, "conv_state": state} | conv.filters(device, 12, 4)


def _varlen_states(device, batch, seqlen):
    x = torch.randn(batch * seqlen, 12, device=device)
    return {"x": x, "cu_seqlens": conv.offsets(device, [seqlen] * batch), "state_len": 4}


def _scan(**options):
    return lambda device, batch, seqlen: scan_inputs(device, batch=batch, seqlen=seqlen, **options)


def _packed_scan(device, batch, seqlen):
    lengths = [3, seqlen - 3] * batch
    arguments = scan_inputs(device, batch=batch, seqlen=seqlen, sequences=len(lengths))
    return arguments | {"cu_seqlens": conv.offsets(device, lengths)}


def _ssd(device, batch, seqlen):
    return ssd_inputs(device, batch=batch, seqlen=seqlen) | {"return_final_states": True}


def _packed_ssd(device, batch, seqlen):
    boundaries = packing(device, [3, seqlen - 3] * batch, (batch, seqlen))
    arguments = ssd_inputs(device, batch=batch, seqlen=seqlen, optional=("D",))
    return arguments | boundaries | {"return_varlen_states": True}


def _norm(second, **options):
    def make(device, batch, seqlen):
        x, other = torch.randn(2, batch, seqlen, 24, device=device)
        weight, bias = torch.randn(2, 24, device=device)
        tensors = {"x": x, "weight": weight, "bias": bias, second: other}
        return {name: tensor.clone() for name, tensor in tensors.items()} | options

    return make


def _requests(device, batch, seqlen):
    return {
        "query_start_loc": conv.offsets(device, [seqlen] * batch),
        "cache_indices": torch.arange(batch, 0, -1, device=device),
        "has_initial_state": torch.arange(batch, device=device) > 0,
    }


def _served_conv(device, batch, seqlen):
    x, pool = torch.randn(batch * seqlen, 12, device=device), torch.randn(9, 12, 3, device=device)
    requests = _requests(device, batch, seqlen)
    return {"x": x.T, "conv_states": pool} | conv.filters(device, 12, 4) | requests


def _served_conv_update(device, batch, seqlen):
    slots = _requests(device, batch, seqlen)["cache_indices"]
    pool = {"conv_state": torch.randn(9, 12, 3, device=device), "conv_state_indices": slots}
    return _conv_update(device, batch, seqlen) | pool


def _served_scan(device, batch, seqlen):
    arguments = scan_inputs(device, batch=1, seqlen=batch * seqlen, optional=("D", "z"))
    del arguments["return_last_state"]
    pool = {"ssm_states": torch.randn(9, 6, 16, device=device)}
    rows = tokens_as(lambda tensor: tensor[0].clone(), arguments)
    return rows | pool | _requests(device, batch, seqlen)


def _served_step(device, batch, seqlen):
    arguments = step_inputs(device, batch, (2, 8), 16, slots=9)
    slots = _requests(device, batch, seqlen)["cache_indices"]
    return arguments | {"state_batch_indices": slots, "out": torch.zeros_like(arguments["x"])}


def _served_ssd(device, batch, seqlen):
    arguments = ssd_inputs(device, seqlen=batch * seqlen, optional=("D",))
    arguments |= {name: arguments[name][0].clone() for name in ("x", "dt", "B", "C")}
    return arguments | {
        "cu_seqlens": conv.offsets(device, [seqlen] * batch),
        "cu_chunk_seqlens": conv.offsets(device, [seqlen] * batch),
        "last_chunk_indices": torch.arange(batch, device=device),
        "seq_idx": torch.arange(batch, device=device),
        "out": torch.zeros_like(arguments["x"]),
    }


def _training(function, make):
    return Call(function, make, trains=True)


TRAINING = {
    "conv": _training(anymamba.causal_conv1d_fn, _conv(conv.TIME_LAST)),
    "conv-channel-last": _training(anymamba.causal_conv1d_fn, _conv(conv.CHANNEL_LAST)),
    "scan": _training(anymamba.selective_scan_fn, _scan()),
    "scan-complex": _training(anymamba.selective_scan_fn, _scan(is_complex=True, groups=(0, 2))),
    "scan-packed": _training(anymamba.selective_scan_fn, _packed_scan),
    "mamba-inner": _training(
        anymamba.mamba_inner_fn, lambda device, *sizes: inner_inputs(device, torch.float32, *sizes)
    ),
    "ssd": _training(anymamba.mamba_chunk_scan_combined, _ssd),
    "ssd-packed": _training(anymamba.mamba_chunk_scan_combined, _packed_ssd),
    "split-conv-scan": _training(
        anymamba.mamba_split_conv1d_scan_combined,
        lambda device, *sizes: mixer_inputs(device, torch.float32, *sizes, mlp=3),
    ),
    "layer-norm": _training(anymamba.layer_norm_fn, _norm("residual", prenorm=True)),
    "rms-norm": _training(anymamba.rms_norm_fn, _norm("residual")),
    "gated-layer-norm": _training(anymamba.layernorm_fn, _norm("z")),
    "gated-rms-norm": _training(anymamba.rmsnorm_fn, _norm("z", group_size=8)),
}
DECODING = {
    "conv-update": Call(anymamba.causal_conv1d_update, _conv_update, ("conv_state",)),
    "varlen-states": Call(anymamba.causal_conv1d_varlen_states, _varlen_states),
    "state-update": Call(
        anymamba.selective_state_update,
        lambda device, batch, _: step_inputs(device, batch, (2, 8), 16, tied=True),
        ("state",),
    ),
    "served-conv": Call(serving.causal_conv1d_fn, _served_conv, ("conv_states",)),
    "served-conv-update": Call(
        serving.causal_conv1d_update, _served_conv_update, ("x", "conv_state")
    ),
    "served-scan": Call(serving.selective_scan_fn, _served_scan, ("z", "ssm_states")),
    "served-state-update": Call(serving.selective_state_update, _served_step, ("state", "out")),
    "served-ssd": Call(serving.mamba_chunk_scan_combined_varlen, _served_ssd, ("out",)),
}
CALLS = TRAINING | DECODING


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our torch operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function.namespace == "anymamba":
            self.calls.setdefault(function, arguments)
        return result
