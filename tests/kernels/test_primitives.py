"""Each AMD primitive against its definition: as machine code on a HIP device, or as simulated."""

import ctypes
import functools
import struct
from ctypes import c_void_p
from pathlib import Path

import pytest
import torch

from anymamba import _core
from tests.support import hip
from tools.kernels.build import build
from tools.kernels.sources import Unit, targets

pytestmark = pytest.mark.tiny

THREADS, ROWS = 128, 128
KERNELS = {"probe_move": THREADS, "probe_compute": THREADS}
SOURCE = Path(__file__).with_name("probe.h").read_text()


@functools.cache
def image_for(unit_target):
    """Cached, since the runtime keeps a pointer to it."""
    return build(Unit("probe", unit_target, SOURCE, KERNELS)).image


@pytest.fixture
def probe(backend, request):
    """Runs one of the kernels on ``values``, and gives its rows of 32-bit words."""
    if backend != "hip":
        pytest.skip("needs a HIP device, which may be simulated")
    cards = [device["target"] for device in _core.describe_backend("hip")["devices"]]
    card = request.getfixturevalue("simulated_card") or cards[0]
    if request.getfixturevalue("simulated_card"):
        unit = Unit("probe", targets()[card], SOURCE, KERNELS)
        request.getfixturevalue("machine").extra_units[card] = [unit]

    def run(kernel, values):
        ordinal = cards.index(card)
        tensors = values, torch.zeros(ROWS, THREADS, dtype=torch.int32)
        given, rows = (hip.RocmTensor(tensor, ordinal) for tensor in tensors)
        argument = ctypes.c_char_p(struct.pack("QQQ", given.data_ptr(), rows.data_ptr(), 0))
        with hip.on_device(ordinal):
            module = hip.create("hipModuleLoadData", image_for(targets()[card]))
            function = hip.create("hipModuleGetFunction", module, kernel.encode())
            shape = 1, 1, 1, THREADS, 1, 1, 4 * THREADS
            hip.call("hipModuleLaunchKernel", function, *shape, None, ctypes.byref(argument), None)
            hip.call("hipStreamSynchronize", c_void_p())
        return iter(rows.cpu())

    return run


def test_values_move_between_the_right_lanes(probe):
    rows = probe("probe_move", torch.zeros(1))
    thread = torch.arange(THREADS)
    wave = int(next(rows)[0])
    assert wave in (32, 64)
    first = thread // wave * wave
    assert next(rows).equal(thread // wave), "uniform"
    assert next(rows).equal(first + (5 * thread + 3) % wave), "shuffle"
    assert next(rows).view(torch.float32).equal(first * wave + wave * (wave - 1) / 2), "wave_sum"
    assert next(rows).equal(thread ^ (wave - 1)), "wave_barrier"
    assert next(rows).equal(thread.flip(0)), "barrier"
    for mask in range(1, wave):
        assert next(rows).equal(thread ^ mask), f"shuffle_xor<{mask}>"
    for width in (w for w in (2, 4, 8, 16, 32, 64) if w <= wave):
        for delta in (d for d in (1, 2, 3, 4, 8, 16, 32) if d < width):
            for name, source in (("up", thread - delta), ("down", thread + delta)):
                inside = source // width == thread // width
                assert next(rows)[inside].equal(source[inside]), f"shuffle_{name}<{delta}, {width}>"


def test_conversions_round_to_even_and_functions_keep_float32_accuracy(probe):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65520.0, 2**-25, 3 * 2**-25]
    edges = [*ties, 3.4e38, torch.inf, -torch.inf, torch.nan, 1.0, 0.0, -100.0, 100.0, 1e-20]
    x = torch.cat([torch.tensor(edges), torch.linspace(-20, 20, THREADS - len(edges))])
    y = x.view(-1, 2).flip(1).flatten()
    rows = probe("probe_compute", x)

    def expect(actual, expected, rtol=0.0, atol=0.0):
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True
        )

    for dtype in (torch.float16, torch.bfloat16):
        expect(next(rows).view(dtype), torch.stack([x, y], 1).flatten().to(dtype))
    expect(next(rows).view(torch.float32), x.view(torch.float16)[1::2])
    words = [[word % 2**32 for word in tensor.view(torch.int32).tolist()] for tensor in (x, y)]
    assert [word % 2**32 for word in next(rows).tolist()] == [
        a * b >> 32 for a, b in zip(*words, strict=True)
    ]
    expect(next(rows).view(torch.float32), torch.fmin(x, y))
    expect(next(rows).view(torch.float32), torch.fmax(x, y))

    # Results below the smallest normal number may be flushed to zero.
    for function in (torch.exp2, torch.log2, torch.reciprocal, torch.rsqrt):
        expect(next(rows).view(torch.float32), function(x.double()).float(), 2**-22, 2**-126)
    # These round x * log2(e) first, which costs them a relative |x| * 2^-24.
    for function in (torch.sigmoid, torch.nn.functional.softplus):
        expect(next(rows).view(torch.float32), function(x.double()), 2e-6, 2**-126)
