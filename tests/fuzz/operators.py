"""A random valid call of each public operator, with its float64 answer."""

import itertools
import math

import torch

import anymamba
from anymamba._reference import conv, norm, state_update
from tests.fuzz.draw import Case
from tests.support.conv import packed_reference
from tests.support.mamba_inner import inner_block
from tests.support.scan import scan_recurrence
from tests.support.split_conv_scan import mixer_block
from tests.support.ssd import ssd_recurrence


def filters(draw, dim):
    width = draw.size(12, 2) if draw.chance(0.4) else 4
    return width, {
        "weight": draw.weight(dim, width, scale=width**-0.5),
        "bias": draw.maybe(draw.weight(dim)),
        "activation": draw.choice([None, "silu", "swish"]),
    }


def causal_conv1d(draw):
    batch, dim, seqlen = draw.size(4), draw.size(160), draw.size(300)
    width, arguments = filters(draw, dim)
    arguments |= {"x": draw.activation(batch, dim, seqlen), "return_final_states": draw.chance()}
    reference, count, offsets = conv.causal_conv1d_ref, batch, draw.offsets(batch, seqlen)
    if draw.chance(0.3) and len(offsets) > 1:
        arguments["cu_seqlens"] = draw.indices(offsets)
        reference, count = packed_reference, len(offsets) - 1
    elif draw.chance(0.4):
        arguments["seq_idx"] = draw.ids(batch, seqlen)
    arguments["initial_states"] = draw.maybe(draw.activation(count, dim, width - 1))
    return Case(anymamba.causal_conv1d_fn, reference, arguments, trains=True)


def through_slots(reference, pool_name, slots_name, per_row):
    """``reference``, for states that are rows of a pool. A slot outside it has the output 0."""

    def pooled(**arguments):
        pool, slots = arguments.pop(pool_name), arguments.pop(slots_name, None)
        if slots is None:
            return reference(**arguments, **{pool_name: pool})
        live = (slots >= 0) & (slots < len(pool))
        out, states = torch.zeros_like(arguments["x"]), pool[slots[live]]
        rows = {n: arguments[n][live] for n in per_row if arguments[n] is not None}
        out[live] = reference(**arguments | rows, **{pool_name: states})
        pool[slots[live]] = states
        return out

    return pooled


def causal_conv1d_update(draw):
    batch, dim = draw.size(9), draw.size(300)
    width, arguments = filters(draw, dim)
    pool = batch + 2 if draw.chance() else batch
    positions = [draw.randint(0, 99) for _ in range(batch)]
    arguments |= {
        "x": draw.activation(batch, dim, *[draw.size(12)] * draw.chance()),
        "conv_state": draw.activation(pool, dim, width - 1 + draw.choice([0, 1, 1, 5])),
        "cache_seqlens": draw.indices(positions) if draw.chance(0.3) else None,
        "conv_state_indices": draw.indices(draw.slots(batch, pool)) if pool > batch else None,
    }
    names = ("conv_state", "conv_state_indices", ("x", "cache_seqlens"))
    reference = through_slots(conv.causal_conv1d_update_ref, *names)
    return Case(anymamba.causal_conv1d_update, reference, arguments, ("conv_state",))


def causal_conv1d_varlen_states(draw):
    tokens = draw.size(60)
    arguments = {
        "x": draw.activation(tokens, draw.size(300)),
        "cu_seqlens": draw.indices(draw.offsets(1, tokens)),
        "state_len": draw.size(9),
    }
    functions = anymamba.causal_conv1d_varlen_states, conv.causal_conv1d_varlen_states_ref
    return Case(*functions, arguments)


def scan_arguments(draw, batch, seqlen, is_complex=False, constants=True):
    dim, dstate = draw.size(80), draw.size(40) if draw.chance() else 16

    def numbers(real):
        imaginary = draw.normal(*real.shape)
        return draw.parameter(torch.complex(real, imaginary) if is_complex else real)

    def coefficients():
        if constants and draw.chance(0.15):
            return numbers(draw.normal(dim, dstate))
        groups = [draw.divisor(dim)] * draw.chance(0.3)
        return draw.activation(batch, *groups, dstate, seqlen << is_complex, scale=0.5)

    softplus = draw.chance(0.8)
    steps = {"mean": -1.5} if softplus else {"mean": 0.2, "scale": 0.05}
    return numbers, {
        "u": draw.activation(batch, dim, seqlen),
        "delta": draw.activation(batch, dim, seqlen, **steps),
        "A": numbers(-(draw.normal(dim, dstate) - 0.5).exp()),
        "B": coefficients(),
        "C": coefficients(),
        "D": draw.maybe(draw.weight(dim)),
        "z": draw.maybe(draw.activation(batch, dim, seqlen)),
        "delta_bias": draw.maybe(draw.weight(dim, scale=0.02)),
        "delta_softplus": softplus,
    }


def selective_scan(draw):
    batch, seqlen = draw.size(3), draw.size(150)
    numbers, arguments = scan_arguments(draw, batch, seqlen, draw.chance(0.2))
    count = batch
    if draw.chance(0.25):
        offsets = draw.offsets(batch, seqlen)
        arguments["cu_seqlens"], count = draw.indices(offsets), len(offsets) - 1
    elif draw.chance(0.3):
        arguments["seq_idx"] = draw.ids(batch, seqlen)
    arguments["initial_state"] = draw.maybe(numbers(draw.normal(count, *arguments["A"].shape)))
    arguments["return_last_state"] = draw.chance()
    return Case(anymamba.selective_scan_fn, scan_recurrence, arguments, trains=True)


def mamba_inner(draw):
    dim, dstate, rank, out = (draw.size(most, 2) for most in (40, 20, 5, 9))
    dtype = draw.main_dtype

    def projection(rows, columns):
        return draw.place((draw.normal(rows, columns) * max(columns, 1) ** -0.5).to(dtype))

    arguments = {
        "xz": draw.place(draw.normal(draw.size(3, 2), 2 * dim, draw.size(70, 2)).to(dtype)),
        "conv1d_weight": draw.weight(dim, 1, draw.size(6, 2), scale=0.5),
        "conv1d_bias": draw.maybe(draw.weight(dim, scale=0.5)),
        "x_proj_weight": projection(rank + 2 * dstate, dim),
        "delta_proj_weight": projection(dim, rank),
        "out_proj_weight": projection(out, dim),
        "out_proj_bias": draw.maybe(draw.weight(out)),
        "A": draw.rates(dim, dstate),
        "D": draw.maybe(draw.weight(dim)),
        "delta_bias": draw.maybe(draw.weight(dim)),
        "checkpoint_lvl": draw.randint(0, 1),
    }
    return Case(
        anymamba.mamba_inner_fn, inner_block, arguments, trains=True, rounds_to=("xz",), stages=5
    )


def step_arguments(draw, batch, slots, has_heads=True):
    dstate = draw.size(140, 2)
    rows = (draw.size(6), draw.size(70)) if has_heads else (draw.size(140),)
    groups = [draw.divisor(rows[0])] * has_heads
    tied = has_heads and draw.chance(0.7)
    own = (rows[0], 1) if tied else rows
    return {
        "state": draw.weight(slots, *rows, dstate),
        "x": draw.activation(batch, *rows),
        "dt": draw.activation(batch, *own, mean=0.5, scale=0.1).expand(batch, *rows),
        "A": draw.rates(*own, 1 if tied else dstate).expand(*rows, dstate),
        "B": draw.activation(batch, *groups, dstate),
        "C": draw.activation(batch, *groups, dstate, scale=0.3),
        "D": draw.maybe(draw.weight(*own).expand(rows)),
        "z": draw.maybe(draw.activation(batch, *rows)),
        "dt_bias": draw.maybe(draw.weight(*own, scale=0.1).expand(rows)),
        "dt_softplus": draw.chance(),
    }


def selective_state_update(draw):
    batch = draw.size(5)
    pool = batch + 2 if draw.chance() else batch
    arguments = step_arguments(draw, batch, pool, draw.chance())
    if pool > batch:
        arguments["state_batch_indices"] = draw.indices(draw.slots(batch, pool))
    names = ("state", "state_batch_indices", ("x", "dt", "B", "C", "z"))
    reference = through_slots(state_update.selective_state_update_ref, *names)
    return Case(anymamba.selective_state_update, reference, arguments, ("state",))


def ssd_arguments(draw, *tokens):
    nheads, headdim, dstate = draw.size(4), draw.size(70), draw.size(70)
    ngroups, softplus = draw.divisor(nheads), draw.chance(0.8)
    steps = {"mean": -1.5} if softplus else {"mean": 0.2, "scale": 0.2}
    # Ends that no sum of 16-bit values comes close to: at one, the gradient jumps.
    limit = draw.choice([(0.0, math.inf), (0.1001, 0.3003)]) if softplus else (0.0123, 9.0)
    return (nheads, headdim, dstate), {
        "x": draw.activation(*tokens, nheads, headdim),
        "dt": draw.activation(*tokens, nheads, **steps),
        "A": draw.rates(nheads),
        "B": draw.activation(*tokens, ngroups, dstate, scale=0.5),
        "C": draw.activation(*tokens, ngroups, dstate, scale=0.5),
        "chunk_size": draw.choice([1, 50, 64, 256]),
        "D": draw.maybe(draw.weight(nheads, *[headdim] * draw.chance(0.3))),
        "z": draw.maybe(draw.activation(*tokens, nheads, headdim)),
        "dt_bias": draw.maybe(draw.weight(nheads, scale=0.1)),
        "dt_softplus": softplus,
        "dt_limit": limit,
    }


def chunk_scan(draw):
    batch, seqlen = draw.size(2), draw.size(150)
    state, arguments = ssd_arguments(draw, batch, seqlen)
    arguments["return_final_states"] = draw.chance()
    offsets = draw.offsets(batch, seqlen)
    if draw.chance(0.3) and len(offsets) > 1:
        spans = enumerate(itertools.pairwise(offsets))
        ids = [index for index, (start, end) in spans for _ in range(start, end)]
        arguments |= {
            "seq_idx": draw.indices(ids + [-1] * (batch * seqlen - len(ids)), batch, seqlen),
            "cu_seqlens": draw.indices(offsets),
            "return_varlen_states": draw.chance(0.7),
            "varlen_initial_states": draw.maybe(draw.weight(len(offsets) - 1, *state)),
        }
    else:
        arguments["initial_states"] = draw.maybe(draw.weight(batch, *state))
        arguments["seq_idx"] = draw.ids(batch, seqlen) if draw.chance(0.3) else None
    functions = anymamba.mamba_chunk_scan_combined, ssd_recurrence
    return Case(*functions, arguments, trains=True, rounds_to=("x",))


def split_conv_scan(draw):
    batch, seqlen, nheads, dstate = (draw.size(most, 2) for most in (2, 70, 4, 24))
    headdim, ngroups, mlp = draw.size(24, 8), draw.divisor(nheads), draw.choice([0, 0, 3, 8])
    inner, out = nheads * headdim, draw.size(9, 2)
    channels = inner + 2 * ngroups * dstate
    zxbcdt = draw.activation(batch, seqlen, 2 * mlp + inner + channels + nheads)
    arguments = {
        "zxbcdt": zxbcdt,
        "conv1d_weight": draw.weight(channels, draw.size(6, 2), scale=0.5),
        "conv1d_bias": draw.maybe(draw.weight(channels, scale=0.5)),
        "dt_bias": draw.maybe(draw.weight(nheads)),
        "A": draw.rates(nheads),
        "D": draw.weight(nheads, *[headdim] * draw.chance(0.3)),
        "chunk_size": 64,
        "initial_states": draw.maybe(draw.weight(batch, nheads, headdim, dstate)),
        "seq_idx": draw.ids(batch, seqlen) if draw.chance(0.3) else None,
        "return_final_states": draw.chance(),
        "rmsnorm_weight": draw.maybe(draw.weight(inner)),
        "rmsnorm_eps": 0.1,
        "headdim": headdim,
        "ngroups": ngroups,
        "norm_before_gate": draw.chance(),
    }
    if draw.chance():
        weight = draw.normal(out, mlp + inner) * inner**-0.5
        arguments["outproj_weight"] = draw.place(weight.to(zxbcdt.dtype))
        arguments["outproj_bias"] = draw.maybe(draw.weight(out))
    functions = anymamba.mamba_split_conv1d_scan_combined, mixer_block
    return Case(*functions, arguments, trains=True, rounds_to=("zxbcdt",), stages=4)


def norm_arguments(draw):
    dim = draw.size(1100, 2)
    shape = (*(draw.size(5) for _ in range(draw.randint(0, 3))), dim)
    return shape, {
        "x": draw.activation(*shape),
        "weight": draw.weight(dim),
        "bias": draw.maybe(draw.weight(dim)),
        # A group of one or two features can have almost no variance.
        "eps": 0.1,
    }


def residual_norm(draw):
    shape, arguments = norm_arguments(draw)
    arguments |= {"residual": draw.maybe(draw.activation(*shape)), "prenorm": draw.chance()}
    if draw.chance(0.1):
        arguments |= {"x1": draw.activation(*shape), "weight1": draw.weight(shape[-1])}
    elif draw.chance(0.1) and len(shape) > 1:
        arguments["rowscale"] = draw.weight(*shape[:-1])
    functions = draw.choice(
        [(anymamba.layer_norm_fn, norm.layer_norm_ref), (anymamba.rms_norm_fn, norm.rms_norm_ref)]
    )
    return Case(*functions, arguments, trains=True, rounds_to=("x", "residual"))


def gated_norm(draw):
    shape, arguments = norm_arguments(draw)
    arguments |= {
        "z": draw.maybe(draw.activation(*shape)),
        "group_size": draw.maybe(draw.divisor(shape[-1])),
        "norm_before_gate": draw.chance(),
    }
    functions = draw.choice(
        [
            (anymamba.layernorm_fn, norm.gated_norm_ref),
            (anymamba.rmsnorm_fn, norm.gated_rms_norm_ref),
        ]
    )
    return Case(*functions, arguments, trains=True)


OPERATORS = [
    causal_conv1d,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
    selective_scan,
    mamba_inner,
    selective_state_update,
    chunk_scan,
    split_conv_scan,
    residual_norm,
    gated_norm,
]
