"""A random valid call of each serving function. Its answer is each request's, run alone."""

import itertools
import math

import torch

from anymamba import serving
from anymamba._reference.conv import causal_conv1d_ref
from anymamba._reference.state_update import selective_state_update_ref
from tests.fuzz.draw import Case
from tests.fuzz.operators import filters, scan_arguments, ssd_arguments, step_arguments
from tests.support.scan import TOKEN_TENSORS, scan_recurrence
from tests.support.ssd import ssd_recurrence


def _requests(draw, most_tokens):
    """Offsets of requests that have a token or more, the size of a pool, and their slots in it."""
    lengths = [draw.size(most_tokens, 2) for _ in range(draw.randint(1, 4))]
    pool = len(lengths) + 2
    slots = draw.indices(draw.slots(len(lengths), pool, padding=(0, -1)))
    return list(itertools.accumulate(lengths, initial=0)), pool, slots


def _live(offsets, slots, pool):
    """The number, tokens and slot of each request that is not padding."""
    for index, (span, slot) in enumerate(zip(itertools.pairwise(offsets), slots, strict=True)):
        if 0 < slot < len(pool):
            yield index, slice(*span), slot


def _cut(arguments, names, index):
    return arguments | {n: arguments[n][index] for n in names if arguments[n] is not None}


def serving_conv(draw):
    (offsets, pool, slots), dim = _requests(draw, 100), draw.size(160)
    width, arguments = filters(draw, dim)
    x = draw.activation(offsets[-1], dim).T
    states = draw.normal(pool, dim, width - 1 + draw.choice([0, 2]))
    arguments |= {
        "x": x,
        "conv_states": draw.place(states.to(draw.choice([x.dtype, torch.float32]))),
        "query_start_loc": draw.indices(offsets),
        "cache_indices": slots,
        "has_initial_state": draw.flags(len(slots)),
    }

    def reference(x, conv_states, query_start_loc, cache_indices, has_initial_state, **options):
        out = torch.full_like(x, math.nan)
        for index, tokens, slot in _live(offsets, cache_indices, conv_states):
            history = conv_states[slot, None, :, : width - 1]
            start = history * has_initial_state[index]
            out[None, :, tokens], history[:] = causal_conv1d_ref(
                x[None, :, tokens], initial_states=start, return_final_states=True, **options
            )
        return out

    return Case(serving.causal_conv1d_fn, reference, arguments, ("conv_states",))


def serving_conv_update(draw):
    (offsets, pool, slots), dim = _requests(draw, 4), draw.size(160)
    width, arguments = filters(draw, dim)
    x, speculates = draw.activation(offsets[-1], dim), draw.chance() and width > 1
    arguments |= {
        "x": x,
        "conv_state": draw.place(draw.normal(pool, dim, width + 2).to(x.dtype)),
        "query_start_loc": draw.indices(offsets),
        "conv_state_indices": slots,
    }
    if speculates:
        arguments["num_accepted_tokens"] = draw.indices([draw.randint(1, 4) for _ in slots])

    def reference(x, conv_state, query_start_loc, conv_state_indices, **options):
        out, accepted = torch.full_like(x, math.nan), options.pop("num_accepted_tokens", None)
        for index, tokens, slot in _live(offsets, conv_state_indices, conv_state):
            first = 0 if accepted is None else int(accepted[index]) - 1
            history, new = conv_state[slot, :, first : first + width - 1], x[tokens].T
            out[tokens] = causal_conv1d_ref(new[None], initial_states=history[None], **options)[0].T
            kept = torch.cat([history, new], 1)[:, new.shape[1] if accepted is None else 1 :]
            conv_state[slot, :, : kept.shape[1]] = kept
        return x.copy_(out)

    return Case(serving.causal_conv1d_update, reference, arguments, ("x", "conv_state"))


def serving_scan(draw):
    offsets, pool, slots = _requests(draw, 80)
    _, arguments = scan_arguments(draw, 1, offsets[-1], constants=False)
    arguments = _cut(arguments, TOKEN_TENSORS, 0) | {
        "ssm_states": draw.weight(pool, *arguments["A"].shape),
        "query_start_loc": draw.indices(offsets),
        "cache_indices": slots,
        "has_initial_state": draw.flags(len(slots)),
    }
    result = "delta" if arguments["z"] is None else "z"

    def reference(ssm_states, query_start_loc, cache_indices, has_initial_state, **rest):
        out = torch.full_like(rest["u"], math.nan)
        for index, tokens, slot in _live(offsets, cache_indices, ssm_states):
            out[None, :, tokens], ssm_states[slot, None] = scan_recurrence(
                **_cut(rest, TOKEN_TENSORS, (None, ..., tokens)),
                initial_state=ssm_states[slot, None] * has_initial_state[index],
                return_last_state=True,
            )
        return rest[result].copy_(out)

    return Case(serving.selective_scan_fn, reference, arguments, (result, "ssm_states"))


def serving_state_update(draw):
    offsets, pool, slots = _requests(draw, 3)
    arguments = step_arguments(draw, offsets[-1], 2 * pool) | {"cu_seqlens": draw.indices(offsets)}
    slots = torch.where(slots == pool, 0, slots)
    moved = torch.where((slots > 0) & (slots < pool), slots + pool, slots)
    arguments |= {"state_batch_indices": slots, "dst_state_batch_indices": draw.maybe(moved)}

    def reference(state, cu_seqlens, state_batch_indices, dst_state_batch_indices, **rest):
        out = torch.zeros_like(rest["x"])
        for index, tokens, slot in _live(offsets, state_batch_indices, state):
            own = state[slot, None].clone()
            for at in range(tokens.start, tokens.stop):
                token = _cut(rest, ("x", "dt", "B", "C", "z"), (at, None))
                out[at] = selective_state_update_ref(own, **token)[0]
            state[slot if dst_state_batch_indices is None else dst_state_batch_indices[index]] = own
        return out

    return Case(serving.selective_state_update, reference, arguments, ("state",))


def serving_chunk_scan(draw):
    offsets, _, slots = _requests(draw, 80)
    state, arguments = ssd_arguments(draw, offsets[-1])
    numbers = draw.indices(list(range(len(slots))))
    chunks = {name: draw.indices(offsets) for name in ("cu_seqlens", "cu_chunk_seqlens")}
    chunks |= {"last_chunk_indices": numbers, "seq_idx": numbers}
    arguments |= chunks | {
        "out": draw.place(torch.zeros(arguments["x"].shape, dtype=arguments["x"].dtype)),
        "initial_states": draw.maybe(draw.weight(len(slots), *state)),
    }

    def reference(out, initial_states, **rest):
        ends, rest = [], {name: value for name, value in rest.items() if name not in chunks}
        for index, tokens in enumerate(map(slice, offsets, offsets[1:])):
            out[None, tokens], end = ssd_recurrence(
                **_cut(rest, ("x", "dt", "B", "C", "z"), (None, tokens)),
                initial_states=None if initial_states is None else initial_states[index, None],
                return_final_states=True,
            )
            ends.append(end)
        return torch.cat(ends)

    functions = serving.mamba_chunk_scan_combined_varlen, reference
    return Case(*functions, arguments, ("out",), rounds_to=("x",))


SERVING = [
    serving_conv,
    serving_conv_update,
    serving_scan,
    serving_state_update,
    serving_chunk_scan,
]
