"""The chunk scan over packed sequences."""

import math

import pytest
import torch

from anymamba import mamba_chunk_scan_combined
from tests.support.accuracy import assert_accurate
from tests.support.ssd import PER_HEAD, check_ssd, results_and_gradients, ssd_inputs
from tests.support.tensors import packing

TOKEN_TENSORS = ("x", "dt", "B", "C", "z")
STATES = {"return_final_states": True, "return_varlen_states": True}


def resumed(device, lengths, shape=None, dtype=torch.float32, headdim=16, dstate=16):
    """Arguments in which each packed sequence starts from a state of its own."""
    packed = packing(device, lengths, shape)
    batch, seqlen = packed["seq_idx"].shape
    sizes = {"batch": batch, "seqlen": seqlen, "headdim": headdim, "dstate": dstate}
    starts = torch.randn(len(lengths), 2, headdim, dstate, device=device)
    # With a gate and few heads, backward would leave the 16-bit kernels.
    gate = ("z",) if dtype == torch.float32 else ()
    arguments = ssd_inputs(device, dtype, **sizes, optional=("D", "dt_bias", *gate))
    return arguments | packed | STATES | {"varlen_initial_states": starts}


@pytest.mark.parametrize(
    "runs",
    [
        [(0, 3), (1, 5), (2, 6), (3, 2)],
        [(0, 64), (1, 1), (2, 70)],
        [(0, 10), (1, 20), (0, 40)],
        [(4, 40), (2, 30)],
        [(0, 30), (-1, 80)],
        [(-1, 70), (0, 20)],
        [(0, 9), (-1, 3), (-2, 2), (0, 9)],
        [(-1, 20)],
    ],
    ids=str,
)
def test_the_state_restarts_where_the_id_changes(device, runs):
    ids = torch.tensor([[id for id, length in runs for _ in range(length)]], device=device)
    ids = torch.cat([ids, ids.flip(1)])
    arguments = ssd_inputs(device, batch=2, seqlen=ids.shape[1])
    check_ssd(arguments, seq_idx=ids, return_final_states=True)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("lengths", "shape"), [([3, 0, 70, 6, 2], (1, 90)), ([20, 17, 0, 37, 5], (3, 37))], ids=str
)
def test_varlen_states_with_gradients(device, lengths, shape, index_dtype):
    arguments = ssd_inputs(device, batch=shape[0], seqlen=shape[1])
    check_ssd(arguments | packing(device, lengths, shape, index_dtype) | STATES)


def test_cu_seqlens_alone_locates_states_and_restarts_nothing(device):
    offsets = torch.tensor([0, 10, 10, 64, 66], device=device)
    check_ssd(ssd_inputs(device) | STATES, cu_seqlens=offsets)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sequences_that_start_inside_a_chunk_decay_from_their_own_start(device, dtype):
    constant = () if dtype == torch.float32 else PER_HEAD
    *_, states = check_ssd(resumed(device, [25, 0, 70, 1], (1, 100), dtype), constant=constant)
    assert states.dtype == dtype


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([0, 20, 17, 0, 37, 5, 0], (3, 37)),
        ([1] * 9, None),
        ([0, 0], (1, 5)),
        ([0, 0], (1, 0)),
        pytest.param([100, 200], None, marks=pytest.mark.large),
        pytest.param([50, 64, 202, 92, 123], None, marks=pytest.mark.large),
        pytest.param([700, 3, 300], None, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_each_sequence_resumes_from_its_own_state(device, lengths, shape):
    check_ssd(resumed(device, lengths, shape))


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_resumed_sequences_at_a_models_sizes(device, dtype):
    arguments = resumed(device, [70, 130, 9], (1, 215), dtype, headdim=64, dstate=128)
    check_ssd(arguments, constant=() if dtype == torch.float32 else PER_HEAD)


def test_packed_equals_separate_runs(device):
    arguments = resumed(device, [30, 50, 4])
    out, _, states = mamba_chunk_scan_combined(**arguments)
    starts, offsets = arguments.pop("varlen_initial_states"), arguments.pop("cu_seqlens").tolist()
    for index, tokens in enumerate(map(slice, offsets, offsets[1:])):
        alone = {name: arguments[name][:, tokens] for name in TOKEN_TENSORS}
        alone |= {"seq_idx": None, "return_varlen_states": False}
        wanted = mamba_chunk_scan_combined(**arguments | alone, initial_states=starts[index, None])
        assert_accurate(out[:, tokens], wanted[0])
        assert_accurate(states[index, None], wanted[1])


def test_nan_stays_in_its_sequence(device):
    arguments = resumed(device, [10, 30, 7], headdim=5, dstate=7)
    clean = results_and_gradients(arguments)
    for name in TOKEN_TENSORS:
        arguments[name][:, 10:40] = math.nan
    arguments["varlen_initial_states"][1] = math.nan
    spoiled = results_and_gradients(arguments)
    others = arguments["seq_idx"] != 1
    for name in ("result 0", *(f"d{name}" for name in TOKEN_TENSORS)):
        assert torch.equal(spoiled[name][others], clean[name][others]), name
    for name in ("result 2", "dvarlen_initial_states"):
        assert torch.equal(spoiled[name][::2], clean[name][::2]), name


def test_padding_is_never_read(device):
    arguments = resumed(device, [10, 7], (1, 40))
    clean = results_and_gradients(arguments)
    for name in TOKEN_TENSORS:
        arguments[name][:, 17:] = math.nan
    for name, value in results_and_gradients(arguments).items():
        assert torch.equal(value, clean[name]), name


@pytest.mark.parametrize(
    "offsets",
    [[0, 10, 10**6], [-(10**6), 10, 20], [0, 10, 2**40], [0, 10, 5], [0, 10, -7]],
    ids=str,
)
def test_offsets_out_of_range_stay_inside_the_tensors(device, offsets):
    arguments = resumed(device, [10, 10])
    wanted = results_and_gradients(arguments)
    got = results_and_gradients(arguments | {"cu_seqlens": torch.tensor(offsets, device=device)})
    if offsets == sorted(offsets):
        assert all(torch.equal(got[name], wanted[name]) for name in wanted)
    else:
        assert got["result 2"].shape == wanted["result 2"].shape


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("seq_idx", lambda ids: None, ValueError),
        ("seq_idx", lambda ids: ids[:, 1:], ValueError),
        ("seq_idx", lambda ids: ids.float(), TypeError),
        ("cu_seqlens", lambda offsets: None, ValueError),
        ("cu_seqlens", lambda offsets: offsets[None], ValueError),
        ("cu_seqlens", lambda offsets: offsets[:0], ValueError),
        ("cu_seqlens", lambda offsets: offsets.float(), TypeError),
        ("cu_seqlens", lambda offsets: offsets.tolist(), TypeError),
        ("varlen_initial_states", lambda states: states[1:], ValueError),
        ("varlen_initial_states", lambda states: states.double(), TypeError),
    ],
)
def test_bad_input_names_the_argument(device, name, spoil, error):
    arguments = resumed(device, [2, 3])
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^mamba_chunk_scan_combined: {name} must .*, got "):
        mamba_chunk_scan_combined(**arguments)


def test_states_start_per_row_or_per_sequence_but_not_both(device):
    arguments = resumed(device, [2, 3])
    with pytest.raises(ValueError, match="initial_states must be None"):
        mamba_chunk_scan_combined(
            **arguments, initial_states=arguments["varlen_initial_states"][:1]
        )


@pytest.mark.parametrize("dstate", [64, 128])
@pytest.mark.parametrize("lengths", [[700], [5, 630, 0, 60], [330, 2, 340], [64] * 10], ids=str)
def test_segments_that_start_inside_sequences(device, lengths, dstate):
    """Two heads leave most of a GPU idle, so the row is cut."""
    arguments = resumed(device, lengths, (1, 700), torch.bfloat16, dstate=dstate)
    arguments["A"] = torch.tensor([-1e-3, -0.3], device=device)
    check_ssd(arguments, backward=False)
