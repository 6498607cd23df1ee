"""The selective scan over packed sequences."""

import math

import pytest
import torch

from anymamba import selective_scan_fn
from mamba_ssm.ops.selective_scan_interface import selective_scan_ref
from tests.support.accuracy import assert_accurate, assert_matches_reference
from tests.support.scan import (
    TOKEN_TENSORS,
    channel_last,
    check_scan,
    results_and_gradients,
    scan_inputs,
    scan_recurrence,
    tokens_as,
)
from tests.support.tensors import packing, with_gradients

markers = pytest.mark.parametrize("marker", ["seq_idx", "cu_seqlens"])


def packed(device, lengths, shape=None, dtype=torch.float32, marker="cu_seqlens", **sizes):
    """Arguments whose boundaries are given by ``marker`` alone."""
    boundaries = packing(device, lengths, shape)
    batch, seqlen = boundaries["seq_idx"].shape
    count = len(lengths) if marker == "cu_seqlens" else batch
    arguments = scan_inputs(device, dtype, batch=batch, seqlen=seqlen, sequences=count, **sizes)
    return arguments | {marker: boundaries[marker]}


@pytest.mark.tiny
@markers
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matches_the_recurrence(device, marker, dtype, is_complex):
    check_scan(packed(device, [25, 0, 70, 1], (1, 104), dtype, marker, is_complex=is_complex))


@pytest.mark.parametrize(
    "runs",
    [
        [(0, 3), (1, 5), (2, 6), (3, 2)],
        [(0, 32), (1, 32), (2, 1), (3, 70)],
        [(0, 10), (1, 20), (0, 40)],
        [(4, 40), (2, 30)],
        [(0, 30), (-1, 80)],
        [(-1, 70), (0, 20)],
        [(0, 9), (-1, 3), (-2, 2), (0, 9)],
        [(-1, 20)],
        [(0, 300), (1, 3), (2, 400), (-1, 9)],
    ],
    ids=str,
)
def test_the_state_restarts_where_the_id_changes(device, runs):
    ids = torch.tensor([[id for id, length in runs for _ in range(length)]], device=device)
    ids = torch.cat([ids, ids.flip(1)])
    check_scan(scan_inputs(device, dim=3, seqlen=ids.shape[1]), seq_idx=ids)


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        ([3, 5, 6, 2], None),
        ([32, 64, 33, 31], None),
        ([0, 20, 17, 0, 37, 5, 0], (3, 37)),
        ([40, 40], (2, 40)),
        ([1] * 40, None),
        ([0, 0], (1, 5)),
        ([0, 0], (1, 0)),
        ([300, 3, 400], (1, 712)),
        pytest.param([2500, 1, 0, 1500, 90], None, marks=pytest.mark.large),
    ],
    ids=str,
)
def test_each_sequence_resumes_from_its_own_state(device, lengths, shape):
    check_scan(packed(device, lengths, shape, dim=3))


@markers
@pytest.mark.parametrize(
    "sizes",
    [
        {"dstate": 1},
        {"dstate": 40},
        {"dim": 70},
        {"groups": (0, 2)},
        {"groups": (3, 0), "is_complex": True},
        {"optional": ()},
    ],
    ids=str,
)
def test_with_every_other_option(device, marker, sizes):
    arguments = packed(device, [9, 0, 34, 41], (2, 43), torch.bfloat16, marker, **sizes)
    check_scan(tokens_as(channel_last, arguments))


@markers
def test_indices_may_be_wide_and_strided(device, marker):
    arguments = packed(device, [9, 34, 40], (2, 43), marker=marker)
    indices = arguments[marker].long()
    check_scan(arguments | {marker: torch.stack([indices, indices + 1], -1)[..., 0]})


def test_tokens_before_the_first_offset_are_padding(device):
    arguments = packed(device, [9, 31, 5], (2, 45))
    check_scan(arguments, cu_seqlens=arguments["cu_seqlens"] + 36)


def test_no_sequences_at_all(device):
    offsets = torch.zeros(1, dtype=torch.int32, device=device)
    out, _ = check_scan(scan_inputs(device, seqlen=5, sequences=0), cu_seqlens=offsets)
    assert not out.any()


def test_offsets_decide_when_both_are_given(device):
    arguments = packed(device, [9, 31])
    ids = torch.zeros(1, 40, dtype=torch.int32, device=device)
    both = selective_scan_fn(**arguments, seq_idx=ids)
    assert all(map(torch.equal, both, selective_scan_fn(**arguments)))


def test_packed_equals_separate_runs(device):
    arguments = packed(device, [3, 5, 6, 2])
    out, states = selective_scan_fn(**arguments)
    starts, offsets = arguments.pop("initial_state"), arguments.pop("cu_seqlens").tolist()
    for index, tokens in enumerate(map(slice, offsets, offsets[1:])):
        alone = {name: arguments[name][..., tokens] for name in TOKEN_TENSORS}
        wanted = selective_scan_fn(**arguments | alone, initial_state=starts[index, None])
        assert_accurate(out[..., tokens], wanted[0])
        assert_accurate(states[index, None], wanted[1])


@markers
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("middle", [30, 600])
def test_nan_stays_in_its_sequence(device, marker, poison, middle):
    arguments = packed(device, [10, middle, 37], marker=marker, dim=3, dstate=7)
    clean = results_and_gradients(arguments)
    for name in TOKEN_TENSORS:
        arguments[name][..., 10 : 10 + middle] = poison
    arguments["initial_state"][1:2] = poison
    spoiled = results_and_gradients(arguments)
    for name in ("result 0", *(f"d{name}" for name in TOKEN_TENSORS)):
        for others in (slice(10), slice(-37, None)):
            assert torch.equal(spoiled[name][..., others], clean[name][..., others]), name
    for name in ("result 1", "dinitial_state"):
        assert torch.equal(spoiled[name][::2], clean[name][::2]), name


@markers
def test_padding_is_never_used(device, marker):
    arguments = packed(device, [10, 7], (1, 72), marker=marker)
    clean = results_and_gradients(arguments)
    for name in TOKEN_TENSORS:
        arguments[name][..., 17:] = math.nan
    for name, value in results_and_gradients(arguments).items():
        assert torch.equal(value, clean[name]), name


@pytest.mark.parametrize(
    "offsets",
    [[0, 10, 10**6], [-(10**6), 10, 40], [0, 10, 2**40], [0, 10, 5], [0, 10, -7], [90, 0, 40]],
    ids=str,
)
def test_offsets_out_of_range_stay_inside_the_tensors(device, offsets):
    arguments = packed(device, [10, 30])
    wanted = results_and_gradients(arguments)
    got = results_and_gradients(arguments | {"cu_seqlens": torch.tensor(offsets, device=device)})
    if offsets == sorted(offsets):
        assert all(torch.equal(got[name], wanted[name]) for name in wanted)
    else:
        assert got["result 1"].shape == wanted["result 1"].shape


@markers
def test_the_shipped_reference(device, marker):
    arguments = packed(device, [3, 0, 4, 5], (2, 7), marker=marker, groups=(0, 2))
    assert_matches_reference(selective_scan_ref, scan_recurrence, with_gradients(arguments))


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("seq_idx", lambda ids: ids[:, 1:], ValueError),
        ("seq_idx", lambda ids: ids.float(), TypeError),
        ("cu_seqlens", lambda offsets: offsets[None], ValueError),
        ("cu_seqlens", lambda offsets: offsets[:0], ValueError),
        ("cu_seqlens", lambda offsets: offsets.float(), TypeError),
        ("cu_seqlens", lambda offsets: offsets.tolist(), TypeError),
        ("initial_state", lambda states: states[1:], ValueError),
    ],
)
def test_bad_input_names_the_argument(device, name, spoil, error):
    arguments = packed(device, [2, 3]) | packing(device, [2, 3])
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^selective_scan_fn: {name} must .*, got "):
        selective_scan_fn(**arguments)
