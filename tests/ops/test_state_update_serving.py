"""Decode steps on a paged pool: each request equals its own float64 run."""

import itertools
import random

import pytest
import torch

from anymamba._reference.state_update import selective_state_update_ref
from anymamba.serving import selective_state_update
from tests.support.accuracy import assert_accurate
from tests.support.state_update import step_inputs
from tests.support.tensors import DTYPES, exact

PER_TOKEN = ("x", "dt", "B", "C", "z")


def indices(values, device):
    """A strided int32 tensor."""
    dense = torch.tensor(values, dtype=torch.int32, device=device)
    return torch.stack([dense, dense - 1], -1)[..., 0]


def check(arguments, requests, **options):
    """``requests`` holds (tokens, slot read, {token: slot written}); None reads nothing."""
    wide = {name: exact(value) for name, value in arguments.items()}
    before = arguments["state"].clone()
    out = options.setdefault("out", torch.empty_like(arguments["x"]))
    assert selective_state_update(**arguments, **options) is None
    untouched = set(range(len(before)))
    for tokens, source, destinations in requests:
        if source is None:
            assert not out[list(tokens)].any()
            continue
        state = wide["state"][source : source + 1].clone()
        for token in tokens:
            own = {name: wide[name][token : token + 1] for name in PER_TOKEN}
            expected = selective_state_update_ref(**wide | own | {"state": state})
            assert_accurate(out[token], expected[0])
            if token in destinations:
                assert_accurate(arguments["state"][destinations[token]], state[0], "state")
                untouched.remove(destinations[token])
    assert torch.equal(arguments["state"][list(untouched)], before[list(untouched)])


@pytest.mark.tiny
def test_a_slot_that_is_only_read_is_not_written(device):
    check(
        step_inputs(device, 2, (2, 4), 16, slots=6),
        [(range(2), 3, {1: 5})],
        state_batch_indices=indices([3], device),
        dst_state_batch_indices=indices([5], device),
        cu_seqlens=indices([0, 2], device),
    )


@pytest.mark.parametrize("seed", range(24))
def test_mixed_batches(device, seed):
    rng = random.Random(seed)
    count, columns, speculative = rng.randint(1, 5), rng.randint(1, 4), seed % 2 == 1
    null = rng.choice([0, -1])
    slots = 2 * count * columns + 1
    free = rng.sample(range(1, slots), slots - 1)

    def slot():
        return rng.choice([null, -5, slots, 2**31 - 1]) if rng.random() < 0.2 else free.pop()

    def table():
        return [[slot() for _ in range(columns if speculative else 1)] for _ in range(count)]

    sources = table()
    destinations = table() if rng.random() < 0.5 else sources
    offsets = [0, *itertools.accumulate(rng.randint(0, columns + 1) for _ in range(count))]
    accepted = [rng.randint(-1, columns + 1) if speculative else 1 for _ in range(count)]
    requests = []
    for i in range(count):
        tokens = range(offsets[i], offsets[i + 1])
        source = [*sources[i], null][max(accepted[i] - 1, 0)]
        stores = zip(tokens if speculative else tokens[-1:], destinations[i], strict=False)
        stores = {token: slot for token, slot in stores if 0 < slot < slots}
        requests.append((tokens, source if 0 < source < slots else None, stores))

    rows, dstate, tied = rng.choice([((37,), 16, False), ((4, 10), 64, True), ((2, 3), 7, True)])
    dtypes = rng.choice(DTYPES), rng.choice(DTYPES)
    check(
        step_inputs(device, offsets[-1], rows, dstate, 2, *dtypes, tied=tied, slots=slots),
        requests,
        state_batch_indices=indices(sources, device),
        dst_state_batch_indices=None if destinations is sources else indices(destinations, device),
        null_block_id=null,
        num_accepted_tokens=indices(accepted, device) if speculative else None,
        cu_seqlens=indices(offsets, device),
    )


@pytest.mark.parametrize(
    ("rows", "dstate", "state_dtype", "tied"),
    [
        pytest.param((2, 32), 128, torch.bfloat16, True, marks=pytest.mark.tiny),
        pytest.param((2, 16), 128, torch.float32, True, marks=pytest.mark.tiny),
        pytest.param((64,), 16, torch.float32, False, marks=pytest.mark.tiny),
        ((4, 64), 64, torch.float16, True),
        ((2, 32), 256, torch.bfloat16, True),
        ((4, 64), 32, torch.float32, True),
        ((2, 32), 64, torch.float32, False),
    ],
    ids=str,
)
def test_one_token_each_in_whole_tiles(device, rows, dstate, state_dtype, tied):
    """In place, moved, padded, and with nowhere to go."""
    arguments = step_inputs(
        device, 4, rows, dstate, 2, torch.bfloat16, state_dtype, tied=tied, slots=5
    )
    check(
        arguments,
        [([0], 2, {0: 2}), ([1], 1, {1: 4}), ([2], None, {}), ([3], 3, {})],
        state_batch_indices=indices([2, 1, 2**31 - 1, 3], device),
        dst_state_batch_indices=indices([2, 4, 3, -1], device),
        out=arguments["x"],
    )


def test_offsets_are_bounded_and_spare_rows_ignored(device):
    check(
        step_inputs(device, 3, (8,), 8, slots=5),
        [(range(1), 1, {0: 1}), (range(1, 3), 2, {2: 2})],
        state_batch_indices=indices([1, 2, 3, 4], device),
        cu_seqlens=indices([-9, 1, 2**31 - 1, 4], device),
    )


def test_the_output_may_overwrite_x(device):
    arguments = step_inputs(device, 2, (2, 20), 32, tied=True)
    check(arguments, [([0], 0, {0: 0}), ([1], 1, {1: 1})], out=arguments["x"])


def test_accepted_counts_need_slots(device):
    with pytest.raises(ValueError, match="num_accepted_tokens must come with state_batch_indices"):
        selective_state_update(
            **step_inputs(device, 1, (8,), 8), num_accepted_tokens=indices([1], device)
        )


@pytest.mark.parametrize("size", [1.0, -3e-6])
@pytest.mark.parametrize("dstate", [64, 63])
def test_stochastic_rounding_picks_a_neighbour_without_bias(device, size, dstate):
    arguments = step_inputs(device, 2, (2, 32), dstate, state_dtype=torch.float16, tied=True)
    low = torch.tensor(size, dtype=torch.float16)
    high = (low.view(torch.int16) + 1).view(torch.float16)
    arguments["x"].fill_(0.75 * low.item() + 0.25 * high.item())
    arguments |= {"dt": torch.ones_like(arguments["x"]), "dt_bias": None, "dt_softplus": False}
    arguments["B"].fill_(1)
    draws = []
    for _ in range(2):
        arguments["state"].zero_()
        selective_state_update(**arguments, enable_stochastic_rounding=True)
        state = arguments["state"].cpu()
        assert ((state == low) | (state == high)).all()
        draws.append((state == high).double())
        assert abs(draws[-1].mean() - 0.25) < 0.025
    assert abs((draws[0] * draws[1]).mean() - 0.25**2) < 0.015


@pytest.mark.gpu
def test_a_graph_replays_speculative_steps(device):
    arguments = step_inputs(device, 3, (2, 16), 64, slots=6, tied=True)
    arguments |= {
        "state_batch_indices": indices([[1, 2], [3, 4]], device),
        "num_accepted_tokens": indices([1, 1], device),
        "cu_seqlens": indices([0, 1, 3], device),
    }
    out, graph = torch.empty_like(arguments["x"]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        selective_state_update(**arguments, out=out)
    arguments["num_accepted_tokens"][0] = arguments["cu_seqlens"][1] = 2
    eager = arguments | {"state": arguments["state"].clone()}
    graph.replay()
    assert torch.equal(out, selective_state_update(**eager))
    assert torch.equal(arguments["state"], eager["state"])
