"""The simulator can fail: it reports each kind of fault, and passes a sound kernel."""

import ctypes
import struct
from pathlib import Path

import numpy as np
import pytest

from .host_build import KernelCompiler
from .machine import core, kernel_address
from .plugin import IS_SUPPORTED

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="the simulator needs Linux on x86-64")

BLOCKS, THREADS = 2, 128


@pytest.fixture(params=[32, 64], ids="wave{}".format)
def run(request):
    source = Path(__file__).with_name("faults.h").read_text()
    library = KernelCompiler().compile(f'#line 1 "faults.h"\n{source}', request.param)

    def run(name):
        out = np.ctypeslib.as_array(
            ctypes.cast(
                core().am_sim_allocate(4 * BLOCKS * THREADS), ctypes.POINTER(ctypes.c_float)
            ),
            (BLOCKS, THREADS),
        )
        out[:] = 0
        argument = struct.pack("QQ", out.ctypes.data, 0)
        kernel = kernel_address(library, name)
        failure = core().am_sim_run_grid(kernel, argument, BLOCKS, THREADS, 4 * THREADS)
        if failure:
            raise RuntimeError(failure.decode())
        return out

    return run


def test_a_sound_kernel_passes(run):
    thread = np.arange(THREADS)
    assert (run("sound") == (thread ^ 1) + thread[::-1]).all()


@pytest.mark.parametrize("name", ["unwritten_shared", "copy_not_awaited"])
def test_shared_memory_is_nan_until_written(run, name):
    assert np.isnan(run(name)).all()


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("no_barrier_before_load", r"data race.*shared memory.*no barrier\(\)"),
        ("no_barrier_before_store", r"data race.*shared memory.*no barrier\(\)"),
        ("shuffle_as_wave_barrier", r"data race: it loads.*no wave_barrier\(\)"),
        ("store_after_broadcast", r"data race: it stores.*no wave_barrier\(\)"),
        ("different_values", "data race: it stored another value"),
        ("blocks_collide", "data race.*tensor.*in another block"),
        ("copy_awaited_after_barrier", "data race.*shared memory"),
        ("past_shared", "stores 4 bytes at byte 512 of shared memory"),
        ("past_tensor", "loads 4 bytes at byte 1024 of a tensor"),
        ("before_tensor", "loads 4 bytes at byte -4 of a tensor"),
        ("null_tensor", "no memory at"),
        ("misaligned_vector", "misaligned access"),
        ("divergent_barrier", "divergence.*returned"),
        ("different_barriers", "divergence.*barrier on line.*barrier on line"),
        ("divergent_shuffle", "divergence.*cross-lane"),
        ("not_uniform", r"uniform\(\)"),
    ],
)
def test_a_fault_is_reported(run, name, report):
    with pytest.raises(RuntimeError, match=report):
        run(name)


def test_a_race_names_both_lines(run):
    lines = Path(__file__).with_name("faults.h").read_text().splitlines()
    first = lines.index("AM_FAULT(shuffle_as_wave_barrier) {") + 1
    report = rf"earlier access is at faults.h:{first + 1}\b.*thread is at faults.h:{first + 3}\b"
    with pytest.raises(RuntimeError, match=report):
        run("shuffle_as_wave_barrier")
