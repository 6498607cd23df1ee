"""The fewest and smallest cases that launch every instance of the two scans, for an emulator."""

import pytest
import torch

from tests.support.scan import check_scan, scan_inputs
from tests.support.ssd import PER_HEAD, check_ssd, ssd_inputs
from tests.support.tensors import DTYPES, packing

pytestmark = pytest.mark.tiny

F32, F16, BF16 = DTYPES
# A gate would send the chunk scan's backward pass to the float32 kernels.
UNGATED = ("D", "dt_bias", "initial_states")


@pytest.mark.parametrize(
    ("dtype", "seqlen", "kind", "backward"),
    [
        (BF16, 40, {}, True),
        (F16, 72, {}, False),
        (F32, 260, {}, False),
        (F32, 40, {"groups": (0, None)}, True),
        (F32, 40, {"is_complex": True}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("scan_kernels", ["other"], indirect=True)
def test_selective_scan(device, scan_kernels, dtype, seqlen, kind, backward):
    arguments = scan_inputs(device, dtype, batch=1, dim=3, seqlen=seqlen, dstate=4, **kind)
    check_scan(arguments, backward=backward)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dstate", [1, 3])
@pytest.mark.parametrize("seqlen", [40, 43, 392, 395])
@pytest.mark.parametrize("scan_kernels", ["lean"], indirect=True)
def test_lean_selective_scan(device, scan_kernels, dtype, dstate, seqlen):
    check_scan(scan_inputs(device, dtype, batch=1, dim=2, seqlen=seqlen, dstate=dstate))


def test_packed_selective_scan(device):
    arguments = scan_inputs(device, BF16, batch=1, dim=3, seqlen=20, dstate=4, sequences=2)
    check_scan(arguments, cu_seqlens=packing(device, [7, 11], (1, 20))["cu_seqlens"])


@pytest.mark.parametrize(
    ("dtype", "seqlen", "headdim", "dstate", "backward"),
    [
        (BF16, 70, 64, 64, True),
        (F16, 20, 16, 16, True),
        (F32, 40, 16, 16, True),
        (BF16, 20, 16, 128, False),
        (F16, 20, 16, 128, False),
    ],
    ids=str,
)
def test_chunk_scan(device, dtype, seqlen, headdim, dstate, backward):
    sizes = {"seqlen": seqlen, "nheads": 1, "headdim": headdim, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, **sizes, optional=UNGATED)
    constant = () if dtype == F32 else PER_HEAD
    check_ssd(arguments, backward=backward, constant=constant, return_final_states=True)


def test_packed_chunk_scan(device):
    seq_idx = torch.tensor([[0] * 7 + [1] * 13], dtype=torch.int32, device=device)
    arguments = ssd_inputs(device, BF16, seqlen=20, nheads=1)
    check_ssd(arguments, backward=False, seq_idx=seq_idx)
