"""The chunk scan at sizes that take NVIDIA's own plans: relays, duets and operands in parts."""

import pytest
import torch

from anymamba import mamba_chunk_scan_combined
from tests.support.accuracy import assert_accurate
from tests.support.ssd import check_ssd, ssd_inputs, ssd_recurrence
from tests.support.tensors import DTYPES, exact, laid_out, packing, with_gradients

F32, F16, BF16 = DTYPES
UNGATED = ("D", "dt_bias", "initial_states")
GATED = (*UNGATED, "z")


@pytest.mark.parametrize(
    ("dtype", "optional", "nheads", "headdim", "dstate"),
    [
        (BF16, UNGATED, 6, 64, 128),
        (BF16, GATED, 6, 24, 40),
        (F16, UNGATED, 3, 72, 64),
        (F16, GATED, 6, 16, 100),
        (F16, GATED, 6, 16, 104),
    ],
    ids=str,
)
def test_strips_in_pairs(device, dtype, optional, nheads, headdim, dstate):
    sizes = {"seqlen": 270, "nheads": nheads, "headdim": headdim, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, **sizes, optional=optional)
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize(
    ("dtype", "optional", "seqlen", "dstate"),
    [(BF16, UNGATED, 1024, 72), (F16, GATED, 1190, 16), (BF16, UNGATED, 1030, 136)],
    ids=str,
)
def test_a_long_row_in_segments(device, dtype, optional, seqlen, dstate):
    """From 16 chunks on, a relay's inner chunks have loops of their own."""
    sizes = {"batch": 1, "seqlen": seqlen, "nheads": 2, "ngroups": 2, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, **sizes, optional=optional)
    # Slow decays, so that a late token still shows the state that its segment caught up with.
    check_ssd(arguments | {"A": arguments["A"] / 100}, backward=False, return_final_states=True)


@pytest.mark.parametrize("lengths", [[1100], [30, 0, 900, 140]], ids=str)
def test_a_long_packed_row_in_segments(device, lengths):
    arguments = ssd_inputs(device, BF16, batch=1, seqlen=1100, nheads=1, optional=("D",))
    arguments |= packing(device, lengths, (1, 1100)) | {"A": arguments["A"] / 100}
    check_ssd(arguments, backward=False, return_varlen_states=True)


def test_packed_strips_in_pairs(device):
    arguments = ssd_inputs(device, BF16, seqlen=300, nheads=6, optional=("D", "dt_bias"))
    arguments |= packing(device, [70, 0, 3, 150], (1, 300))
    starts = torch.randn(4, 6, 16, 16, device=device)
    check_ssd(arguments, backward=False, varlen_initial_states=starts, return_varlen_states=True)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("nheads", "seqlen", "unaligned"), [(12, 150, ()), (1, 300, ("z",)), (1, 150, ("x",))], ids=str
)
def test_wide_states_that_a_relay_does_not_take(device, dtype, nheads, seqlen, unaligned):
    """Many short rows and unaligned views go to a single team, with two, three or one stages."""
    arguments = ssd_inputs(device, dtype, seqlen=seqlen, nheads=nheads, dstate=128, optional=GATED)
    arguments |= {name: laid_out(arguments[name], offset=1) for name in unaligned}
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize(
    ("dtype", "optional", "nheads", "headdim", "ngroups", "dstate"),
    [
        (F32, UNGATED, 2, 64, 1, 128),
        (F32, GATED, 6, 24, 2, 136),
        (F32, GATED, 4, 72, 1, 16),
        (F32, UNGATED, 2, 16, 2, 72),
        (BF16, GATED, 3, 64, 1, 256),
        (BF16, UNGATED, 2, 16, 2, 136),
        (F16, UNGATED, 4, 20, 2, 300),
    ],
    ids=str,
)
def test_wide_states_in_duets(device, dtype, optional, nheads, headdim, ngroups, dstate):
    """With an odd strip, in two passes, and where a strip has no partner in its group."""
    sizes = {"nheads": nheads, "headdim": headdim, "ngroups": ngroups, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, seqlen=200, **sizes, optional=optional)
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize(("dtype", "dstate"), [(F32, 72), (BF16, 136)], ids=str)
def test_no_layout_changes_a_bit_of_a_duet(device, dtype, dstate):
    arguments = ssd_inputs(device, dtype, seqlen=130, dstate=dstate, optional=GATED)
    wanted = mamba_chunk_scan_combined(**arguments)
    for names in (("x", "z"), ("B",)):
        turned = {name: laid_out(arguments[name], [3, 0, 2, 1], offset=1) for name in names}
        assert torch.equal(mamba_chunk_scan_combined(**arguments | turned), wanted)


@pytest.mark.parametrize(("dtype", "dstate"), [(F32, 72), (BF16, 136)], ids=str)
@pytest.mark.parametrize("size", ["batch", "seqlen", "nheads", "headdim"])
def test_empty_duets(device, dtype, dstate, size):
    arguments = ssd_inputs(device, dtype, dstate=dstate, **{size: 0})
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize(("dtype", "dstate"), [(F32, 72), (BF16, 136)], ids=str)
def test_packed_duets(device, dtype, dstate):
    arguments = ssd_inputs(device, dtype, seqlen=300, nheads=3, dstate=dstate, optional=("D", "z"))
    arguments |= packing(device, [70, 0, 3, 150], (1, 300))
    starts = torch.randn(4, 3, 16, dstate, device=device)
    check_ssd(arguments, backward=False, varlen_initial_states=starts, return_varlen_states=True)


@pytest.mark.parametrize(
    ("dtype", "seqlen", "dstate"),
    [
        (BF16, 300, 128),
        (F16, 300, 128),
        (BF16, 900, 16),
        (F16, 900, 16),
        (BF16, 1900, 72),
        (BF16, 700, 136),
        (F32, 900, 72),
    ],
    ids=str,
)
def test_a_long_row_of_one_head(device, dtype, seqlen, dstate):
    sizes = {"seqlen": seqlen, "nheads": 1, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, **sizes, optional=UNGATED)
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize(
    ("dtype", "optional", "headdim", "ngroups", "dstate"),
    [
        (F32, UNGATED, 64, 1, 72),
        (F32, GATED, 1, 2, 17),
        (BF16, GATED, 24, 1, 16),
    ],
    ids=str,
)
def test_gradients_of_operands_in_parts(device, dtype, optional, headdim, ngroups, dstate):
    sizes = {"nheads": 8, "headdim": headdim, "ngroups": ngroups, "dstate": dstate}
    check_ssd(ssd_inputs(device, dtype, **sizes, optional=optional), return_final_states=True)


@pytest.mark.parametrize(
    ("dtype", "seqlen", "headdim", "ngroups", "dstate"),
    [(BF16, 520, 8, 1, 16), (F16, 70, 4, 2, 136)],
    ids=str,
)
def test_gated_gradients_of_many_heads(device, dtype, seqlen, headdim, ngroups, dstate):
    sizes = {"seqlen": seqlen, "headdim": headdim, "ngroups": ngroups, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, nheads=32, **sizes, optional=GATED)
    check_ssd(arguments, return_final_states=True)


def test_a_gated_gradient_keeps_more_than_sixteen_bits(device):
    """In one chunk from a zero state nothing else is rounded, so these gradients would show it."""
    sizes = {"seqlen": 60, "nheads": 32, "headdim": 12}
    arguments = ssd_inputs(device, BF16, **sizes, optional=("z", "initial_states"))
    arguments["initial_states"].zero_()
    arguments = with_gradients(arguments | {"D": torch.randn(32, 12, device=device)})
    wide = {name: exact(value) for name, value in arguments.items()}
    out, dout = mamba_chunk_scan_combined(**arguments), torch.randn_like(arguments["x"])
    names = ("A", "D", "initial_states")
    ours = torch.autograd.grad(out, [arguments[name] for name in names], dout)
    wanted = torch.autograd.grad(ssd_recurrence(**wide), [wide[n] for n in names], exact(dout))
    for name, got, expected in zip(names, ours, wanted, strict=True):
        assert_accurate(got, expected, name, gradient=True)


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("optional", [UNGATED, GATED], ids=["ungated", "gated"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("batch", "seqlen", "nheads", "headdim", "dstate"),
    [(3, 500, 64, 64, 128), (5, 300, 24, 128, 64), (2, 400, 80, 40, 256), (1, 9000, 16, 64, 128)],
)
def test_a_head_alone_gives_the_bits_that_it_gives_in_a_batch(
    device, batch, seqlen, nheads, headdim, dstate, dtype, optional, is_packed
):
    """The plans differ, and the one for a lone head is checked against the recurrence above."""
    sizes = {"seqlen": seqlen, "nheads": nheads, "headdim": headdim, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, batch=batch, **sizes, optional=optional)
    arguments["return_final_states"] = True
    if is_packed:
        ids = torch.arange(seqlen, device=device) // (seqlen // 3 + 1)
        arguments["seq_idx"] = ids.masked_fill(ids == 1, -1).expand(batch, -1)
    out, final = mamba_chunk_scan_combined(**arguments)
    for head in (0, nheads - 1):
        axes = {"x": 2, "dt": 2, "z": 2, "A": 0, "D": 0, "dt_bias": 0, "initial_states": 1}
        own = {n: arguments[n].narrow(axis, head, 1) for n, axis in axes.items() if n in arguments}
        alone = mamba_chunk_scan_combined(**arguments | own)
        assert torch.equal(alone[0][:, :, 0], out[:, :, head])
        assert torch.equal(alone[1][:, 0], final[:, head])
