"""Inputs for the convolution's tests, and its float64 value on packed sequences."""

import itertools

import torch

from anymamba._reference.conv import causal_conv1d_ref
from tests.support.tensors import laid_out

TIME_LAST, CHANNEL_LAST = (0, 1, 2), (0, 2, 1)
LAYOUTS = [TIME_LAST, CHANNEL_LAST]


def filters(device, dim, width, dtype=torch.float32):
    return {
        "weight": torch.randn(dim, width).to(device, dtype),
        "bias": torch.randn(dim).to(device, dtype),
        "activation": "silu",
    }


def inputs(device, shape, width=4, dtype=torch.float32, order=TIME_LAST, states=0, **padding):
    """Arguments that all want gradients, with initial and final states for ``states`` sequences."""
    x = laid_out(torch.randn(shape).to(device, dtype), order, **padding)
    arguments = {"x": x, **filters(device, shape[1], width)}
    if states:
        arguments["initial_states"] = torch.randn(states, shape[1], width - 1).to(device, dtype)
        arguments["return_final_states"] = True
    for value in arguments.values():
        if isinstance(value, torch.Tensor):
            value.requires_grad_()
    return arguments


def offsets(device, lengths, start=0, dtype=torch.int32):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=dtype, device=device)


def packed_reference(x, cu_seqlens, initial_states=None, return_final_states=False, **options):
    """Each sequence on its own."""
    batch, dim, seqlen = x.shape
    tokens = x.transpose(0, 1).reshape(1, dim, batch * seqlen)
    out, finals = torch.zeros_like(tokens), []
    for i, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        initial = None if initial_states is None else initial_states[i : i + 1]
        out[..., start:end], final = causal_conv1d_ref(
            tokens[..., start:end], initial_states=initial, return_final_states=True, **options
        )
        finals.append(final)
    out = out.reshape(dim, batch, seqlen).transpose(0, 1)
    return (out, torch.cat(finals)) if return_final_states else out
