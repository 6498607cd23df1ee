"""The selective scan as a server calls it: packed requests, and states in a pool."""

import itertools

import pytest
import torch

from anymamba.serving import selective_scan_fn
from tests.support.accuracy import assert_accurate
from tests.support.scan import channel_last, scan_inputs, scan_recurrence, tokens_as
from tests.support.tensors import DTYPES, exact, far_apart, laid_out


def requests(device, lengths, dtype=torch.float32, slots=8, pool_dtype=torch.float32, **sizes):
    sizes = {"optional": ("D", "z", "delta_bias")} | sizes
    arguments = scan_inputs(device, dtype, batch=1, seqlen=sum(lengths), **sizes)
    del arguments["return_last_state"]
    return tokens_as(lambda tensor: channel_last(tensor)[0], arguments) | {
        "ssm_states": torch.randn(slots, *arguments["A"].shape).to(device, pool_dtype),
        "query_start_loc": indices(device, [0, *itertools.accumulate(lengths)]),
    }


def indices(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def scan_alone(arguments, begin, end, state):
    """The output and the end state of tokens ``begin`` to ``end``, in float64."""
    names = ("A", "D", "delta_bias", "delta_softplus", "u", "delta", "B", "C", "z")
    wide = {name: exact(arguments[name]) for name in names if name in arguments}
    wide |= {name: wide[name][None, ..., begin:end] for name in names[4:] if name in wide}
    start = None if state is None else exact(state)[None]
    out, last = scan_recurrence(**wide, initial_state=start, return_last_state=True)
    return out[0], last[0]


def check(arguments, reads, writes):
    """Request ``i`` starts from slot ``reads[i]``, or from zero for None, and leaves its state
    after ``n`` tokens in ``writes[i][n]``. If it writes nothing, its output is not specified."""
    pool = arguments["ssm_states"]
    before, outputs, states = pool.clone(), [], {}
    bounds = itertools.pairwise(arguments["query_start_loc"].tolist())
    for (begin, end), read, stores in zip(bounds, reads, writes, strict=True):
        start = None if read is None else before[read]
        if stores:
            outputs.append((slice(begin, end), scan_alone(arguments, begin, end, start)[0]))
        for count, slot in stores.items():
            states[slot] = scan_alone(arguments, begin, begin + count, start)[1]

    out = selective_scan_fn(**arguments)
    assert out is arguments.get("z", arguments["delta"])
    for tokens, wanted in outputs:
        assert_accurate(out[:, tokens], wanted, f"tokens {tokens}")
    for slot in range(len(pool)):
        if slot in states:
            assert_accurate(pool[slot], states[slot], f"slot {slot}")
        else:
            assert torch.equal(pool[slot], before[slot]), f"slot {slot}"


def routed(device, slots, resumes):
    return {
        "cache_indices": indices(device, slots),
        "has_initial_state": indices(device, resumes, torch.bool),
    }


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("narrow_pool", [False, True], ids=["float32_pool", "same_pool"])
def test_requests_resume_from_their_slots(device, dtype, narrow_pool):
    pool_dtype = dtype if narrow_pool else torch.float32
    arguments = requests(device, [37, 1, 70], dtype, pool_dtype=pool_dtype, dim=8)
    arguments |= routed(device, [5, 2, 7], [True, True, False])
    check(arguments, [5, 2, None], [{37: 5}, {1: 2}, {70: 7}])


@pytest.mark.parametrize(
    "sizes",
    [
        {"optional": ()},
        {"dim": 70},
        {"dstate": 1},
        {"dstate": 100},
        {"groups": (2, 2)},
    ],
    ids=str,
)
@pytest.mark.parametrize("time_last", [False, True], ids=["channel_last", "time_last"])
def test_any_size_and_layout(device, sizes, time_last):
    arguments = requests(device, [9, 71], torch.bfloat16, **sizes)
    if time_last:
        arguments = {n: v.contiguous() if torch.is_tensor(v) else v for n, v in arguments.items()}
    check(arguments | routed(device, [3, 1], [False, True]), [None, 1], [{9: 3}, {71: 1}])


@pytest.mark.parametrize("gated", [False, True], ids=["over_delta", "over_z"])
def test_a_long_request_overwrites_its_input_only_after_using_it(device, gated):
    arguments = requests(device, [1100], dim=3, optional=("z",) * gated)
    check(arguments | routed(device, [4], [True]), [4], [{1100: 4}])


def test_by_default_each_request_starts_from_zero_in_the_slot_of_its_number(device):
    check(requests(device, [5, 8]), [None, None], [{5: 0}, {8: 1}])


@pytest.mark.parametrize(
    ("null", "padding"), [(0, 0), (-1, -1), (0, 8), (None, -5), (0, 2**31 - 1)]
)
def test_a_null_slot_or_one_outside_the_pool_touches_no_state(device, null, padding):
    arguments = requests(device, [5, 8, 3]) | routed(device, [1, padding, 7], [True] * 3)
    check(arguments | {"null_block_id": null}, [1, None, 7], [{5: 1}, {}, {3: 7}])


def test_an_empty_request_stores_its_start_state(device):
    arguments = requests(device, [0, 4, 0]) | routed(device, [1, 2, 3], [True, True, False])
    check(arguments, [1, 2, None], [{0: 1}, {4: 2}, {0: 3}])


def test_pools_and_indices_may_be_strided(device):
    arguments = requests(device, [5, 40])
    arguments |= {
        "ssm_states": laid_out(arguments["ssm_states"], [0, 2, 1], pad=3, offset=1),
        "cache_indices": indices(device, [[6, 1], [4, 1]], torch.int64)[:, 0],
        "has_initial_state": indices(device, [[1, 0], [0, 1]])[:, 0],
    }
    check(arguments, [6, None], [{5: 6}, {40: 4}])


@pytest.mark.large
def test_a_pool_past_32_bits(device):
    arguments = requests(device, [5, 40], pool_dtype=torch.bfloat16)
    arguments["ssm_states"] = far_apart(arguments["ssm_states"], 0)
    check(arguments | routed(device, [7, 6], [True, True]), [7, 6], [{5: 7}, {40: 6}])


def test_a_batch_of_equal_requests(device):
    arguments = scan_inputs(device, torch.bfloat16, batch=3, seqlen=40, optional=("D", "z"))
    pool = torch.randn(5, 6, 16, device=device)
    wide = {name: exact(value) for name, value in arguments.items()}
    wanted, last = scan_recurrence(**wide, initial_state=exact(pool[[4, 1, 2]]))
    del arguments["return_last_state"]
    out = selective_scan_fn(**arguments, ssm_states=pool, **routed(device, [4, 1, 2], [True] * 3))
    assert_accurate(out, wanted)
    assert_accurate(pool[[4, 1, 2]], last)


def prefix_cache(device, table, resumes, block_size, initial, first, last):
    return routed(device, table, resumes) | {
        "block_size": block_size,
        "initial_state_idx": indices(device, initial),
        "block_idx_first_scheduled_token": indices(device, first),
        "block_idx_last_scheduled_token": indices(device, last),
    }


def test_a_shared_prefix_is_read_and_not_written(device):
    arguments = requests(device, [2, 2])
    arguments |= prefix_cache(device, [[3, 5], [3, 6]], [True] * 2, 16, [0, 0], [1, 1], [1, 1])
    check(arguments, [3, 3], [{2: 5}, {2: 6}])


@pytest.mark.parametrize("block", [5, 32, 48])
def test_the_state_closing_each_block_goes_to_its_column(device, block):
    arguments = requests(device, [2 * block + 3, 2 * block])
    table = [[1, 2, 3, 0], [4, 5, 6, 7]]
    arguments |= prefix_cache(device, table, [False, True], block, [0, 0], [0, 1], [2, 2])
    writes = [{block: 1, 2 * block: 2, 2 * block + 3: 3}, {block: 5, 2 * block: 6}]
    check(arguments, [None, 4], writes)


def test_a_request_that_starts_inside_a_block(device):
    arguments = requests(device, [20, 45])
    table = [[1, 2, 0, 0], [3, 4, 5, 6]]
    arguments |= prefix_cache(device, table, [False, True], 16, [0, 0], [0, 0], [1, 3]) | {
        "cu_chunk_seqlen": indices(device, [0, 16, 20, 27, 43, 59, 65]),
        "last_chunk_indices": indices(device, [1, 5]),
    }
    check(arguments, [None, 3], [{16: 1, 20: 2}, {7: 3, 23: 4, 39: 5, 45: 6}])


def test_blocks_of_a_long_request(device):
    arguments = requests(device, [1100], dim=3)
    arguments |= prefix_cache(device, [[1, 2, 3, 4]], [True], 400, [0], [1], [3])
    check(arguments, [1], [{400: 2, 800: 3, 1100: 4}])


def test_null_and_missing_columns_are_skipped(device):
    arguments = requests(device, [40, 40])
    table = [[0, 2, 3], [4, 5, 6]]
    arguments |= prefix_cache(device, table, [True, True], 16, [-1, 9], [0, 2], [2, 2**30])
    check(arguments, [None, None], [{32: 2, 40: 3}, {16: 6}])


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("u", lambda u: u[0], ValueError),
        ("z", lambda z: z[:, 1:], ValueError),
        ("ssm_states", lambda pool: pool[:, 1:], ValueError),
        ("ssm_states", lambda pool: pool.double(), TypeError),
        ("ssm_states", lambda pool: pool[:1].expand_as(pool), ValueError),
        ("query_start_loc", lambda offsets: offsets.float(), TypeError),
        ("cache_indices", lambda table: table[:, 0], ValueError),
        ("cache_indices", lambda table: None, ValueError),
        ("has_initial_state", lambda flags: flags[1:], ValueError),
        ("block_size", lambda size: 0, ValueError),
        ("initial_state_idx", lambda columns: None, ValueError),
        ("block_idx_first_scheduled_token", lambda columns: columns[1:], ValueError),
        ("block_idx_last_scheduled_token", lambda columns: columns.float(), TypeError),
    ],
)
def test_bad_input_names_the_argument_and_changes_nothing(device, name, spoil, error):
    arguments = requests(device, [2, 3])
    arguments |= prefix_cache(device, [[1, 2], [3, 4]], [True] * 2, 16, [0, 0], [1, 1], [1, 1])
    pool, z = arguments["ssm_states"].clone(), arguments["z"].clone()
    with pytest.raises(error, match=f"^serving.selective_scan_fn: {name} must .*, got "):
        selective_scan_fn(**arguments | {name: spoil(arguments[name])})
    assert torch.equal(arguments["ssm_states"], pool)
    assert torch.equal(arguments["z"], z)
