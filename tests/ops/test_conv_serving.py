"""The convolution on a paged pool: each request equals its own float64 run."""

import itertools
import random

import pytest
import torch

from anymamba._reference.conv import causal_conv1d_ref
from anymamba.serving import causal_conv1d_fn, causal_conv1d_update
from tests.support.accuracy import assert_accurate
from tests.support.conv import CHANNEL_LAST, LAYOUTS, filters, offsets
from tests.support.tensors import DTYPES, exact, far_apart, laid_out


def indices(values, device, dtype=torch.int32):
    """A strided tensor."""
    dense = torch.tensor(values, dtype=dtype, device=device)
    return torch.stack([dense, torch.zeros_like(dense)], -1)[..., 0]


def new_pool(device, slots, dim, columns, dtype=torch.bfloat16, order=CHANNEL_LAST):
    """Slots lie apart, as the pages of a cache that holds other states too."""
    return laid_out(torch.randn(2 * slots, dim, columns).to(device, dtype), order)[::2]


def draw_slots(rng, count, null):
    """A pool's size, and for each request a slot of its own or padding."""
    size = count + 2
    padding = [null, -5, size, 2**31 - 1]
    own = rng.sample(range(1, size), count)
    return size, [rng.choice(padding) if rng.random() < 0.25 else slot for slot in own]


def continued(history, tokens, options):
    """The float64 outputs for ``tokens`` (dim, seqlen), and all inputs from the history on."""
    wide = {name: exact(value) for name, value in options.items()}
    out = causal_conv1d_ref(tokens[None], initial_states=history[None], **wide)[0]
    return out, torch.cat([history, tokens], 1)


def check_prefill(x, pool, options, lengths, slots, resumes, null=0):
    device, history = x.device, options["weight"].shape[1] - 1
    expected, bounds = exact(pool), offsets(device, lengths)
    out = causal_conv1d_fn(
        x,
        **options,
        conv_states=pool,
        query_start_loc=bounds,
        cache_indices=indices(slots, device),
        has_initial_state=indices(resumes, device, torch.bool),
        null_block_id=null,
    )
    spans = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
    for span, slot, resumed in zip(spans, slots, resumes, strict=False):
        if 0 < slot < len(pool):
            state, tokens = expected[slot, :, :history], exact(x[:, span].to(pool.dtype))
            wanted, stream = continued(state * resumed, tokens, options)
            assert_accurate(out[:, span], wanted)
            state.copy_(stream[:, stream.shape[1] - history :])
    assert not out[:, sum(lengths) :].any()
    assert torch.equal(exact(pool), expected)


def check_decode(requests, pool, options, slots, accepted, call):
    """``requests`` holds each one's tokens (dim, seqlen), which ``call`` overwrites."""
    history = options["weight"].shape[1] - 1
    expected, inputs = exact(pool), [exact(tokens) for tokens in requests]
    call()
    for i, (out, tokens, slot) in enumerate(zip(requests, inputs, slots, strict=True)):
        if not 0 < slot < len(pool):
            assert not out.any()
        elif tokens.shape[1]:
            first = accepted[i] - 1 if accepted else 0
            wanted, stream = continued(expected[slot, :, first : first + history], tokens, options)
            assert_accurate(out, wanted)
            kept = stream[:, 1 if accepted else tokens.shape[1] :]
            expected[slot, :, : kept.shape[1]] = kept.to(pool.dtype)
    assert torch.equal(exact(pool), expected)


@pytest.mark.tiny
def test_new_resumed_empty_and_padded_prompts(device):
    x = torch.randn(14, 8).to(device, torch.bfloat16).T
    pool, options = new_pool(device, 6, 8, 3), filters(device, 8, 4)
    lengths, slots, resumes = [5, 2, 0, 1, 4], [3, 1, 5, 0, 2], [False, True, True, True, True]
    check_prefill(x, pool, options, lengths, slots, resumes)


@pytest.mark.parametrize("seed", range(24))
def test_mixed_prompts(device, seed):
    rng = random.Random(seed)
    count, dim = rng.randint(1, 7), rng.choice([3, 6, 8, 72])
    width, null = rng.choice([1, 2, 3, 4, 4, 4, 7, 10]), rng.choice([0, -1])
    lengths = [rng.choice([0, 1, 2, 3, 9, 40]) for _ in range(count)]
    size, slots = draw_slots(rng, count, null)
    x = torch.randn(dim, sum(lengths) + rng.choice([0, 3])).to(device, rng.choice(DTYPES))
    pool_dtype = rng.choice([x.dtype, torch.float32])
    pool = new_pool(device, size, dim, width + rng.randint(-1, 2), pool_dtype, rng.choice(LAYOUTS))
    resumes = [rng.random() < 0.6 for _ in range(count)]
    x = laid_out(x, rng.choice([(1, 0), (1, 0), (0, 1)]), pad=rng.choice([0, 2]))
    check_prefill(x, pool, filters(device, dim, width), lengths, slots, resumes, null)


def test_tables_may_have_rows_to_spare(device):
    x, pool = torch.randn(9, 8).to(device, torch.bfloat16).T, new_pool(device, 4, 8, 3)
    check_prefill(x, pool, filters(device, 8, 4), [2, 7], [2, 1, 3], [True, False, True])


def test_prompts_are_rounded_to_a_narrower_pool(device):
    x, pool = torch.randn(9, 8).to(device).T, new_pool(device, 3, 8, 3, torch.float16)
    check_prefill(x, pool, filters(device, 8, 4), [2, 7], [2, 1], [True, False])


@pytest.mark.parametrize("seed", range(36))
def test_mixed_steps(device, seed):
    rng = random.Random(seed)
    form, speculative = ["one", "several", "packed"][seed % 3], seed % 2 == 1
    count, dim = rng.randint(1, 7), rng.choice([3, 8, 8, 72])
    width, null = rng.choice([2, 3, 4, 4, 4, 7, 10]), rng.choice([0, -1])
    longest = 1 if form == "one" else rng.randint(1, 5)
    size, slots = draw_slots(rng, count, null)
    columns = width - 1 + (longest - 1 if speculative else rng.randint(0, 1))
    pool = new_pool(device, size, dim, columns, rng.choice(DTYPES), rng.choice(LAYOUTS))
    options, dtype = filters(device, dim, width), rng.choice(DTYPES)
    batch = {"conv_state_indices": indices(slots, device), "null_block_id": null}
    accepted = [rng.randint(1, longest) for _ in range(count)] if speculative else None
    if speculative:
        batch["num_accepted_tokens"] = indices(accepted, device)
    if form == "packed":
        lengths = [rng.randint(0, longest) for _ in range(count)]
        x = torch.randn(sum(lengths), dim).to(device, dtype)
        requests, batch["query_start_loc"] = x.T.split(lengths, 1), offsets(device, lengths)
    else:
        requests = torch.randn(count, dim, longest).to(device, dtype)
        x = requests[..., 0] if form == "one" else requests

    def call():
        assert causal_conv1d_update(x, pool, **options, **batch) is x

    check_decode(list(requests), pool, options, slots, accepted, call)


@pytest.mark.tiny
def test_a_given_out_leaves_the_tokens(device):
    x, pool = torch.randn(3, 8).to(device, torch.bfloat16), new_pool(device, 4, 8, 3)
    before, out, options = x.clone(), x.clone(), filters(device, 8, 4)
    batch = {"conv_state_indices": indices([2, 0, 1], device), "out": out}

    def call():
        assert causal_conv1d_update(x, pool, **options, **batch) is out

    check_decode(list(out[..., None]), pool, options, [2, 0, 1], None, call)
    assert torch.equal(x, before)


def test_a_batch_of_nothing_but_padding(device):
    x, pool, options = (
        torch.randn(5, 8).to(device),
        new_pool(device, 2, 8, 3),
        filters(device, 8, 4),
    )
    check_prefill(x.T, pool, options, [2, 3], [0, -1], [True, True])
    check_prefill(x.T, pool, options, [], [], [])


def test_offsets_and_counts_out_of_range_stay_in_bounds(device):
    x, pool, options = (
        torch.randn(9, 8).to(device),
        new_pool(device, 7, 8, 5),
        filters(device, 8, 4),
    )
    unused, slots = pool[[0, 6]].clone(), indices([1, 2, 3, 4, 5], device)
    bounds = torch.tensor([-7, 4, 2**40, 3, -(2**62), 15], device=device)
    out = causal_conv1d_fn(
        x.T, **options, conv_states=pool, query_start_loc=bounds, cache_indices=slots
    )
    counts = indices([-1, 0, 9, 2**31 - 1, 2], device)
    batch = {"conv_state_indices": slots, "num_accepted_tokens": counts, "query_start_loc": bounds}
    causal_conv1d_update(x, pool, **options, **batch)
    assert out.isfinite().all() and x.isfinite().all() and pool.isfinite().all()
    assert torch.equal(pool[[0, 6]], unused)


@pytest.mark.large
def test_a_prompt_in_the_last_slot_of_a_pool_beyond_32_bits(device):
    x = torch.randn(6, 8).to(device, torch.bfloat16).T
    pool = far_apart(new_pool(device, 3, 8, 3), 0)
    check_prefill(x, pool, filters(device, 8, 4), [6], [2], [True])


@pytest.mark.gpu
def test_decode_replays_from_a_graph(device):
    x, pool = torch.randn(3, 64).to(device, torch.bfloat16), new_pool(device, 5, 64, 3)
    options, table = filters(device, 64, 4), indices([0, 0, 0], device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        causal_conv1d_update(x, pool, **options, conv_state_indices=table)
    for slots in ([1, 2, 3], [4, 0, 1], [2, 1, 0]):
        table.copy_(torch.tensor(slots))
        check_decode(list(x.normal_()[..., None]), pool, options, slots, None, graph.replay)
