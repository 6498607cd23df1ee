"""How the package drives a GPU, against test doubles: devices, streams, capture and failures."""

import ctypes
import threading

import pytest
import torch

from anymamba import causal_conv1d_fn
from anymamba._ops.skinny_linear import skinny_linear
from tests.support import hip

from .machine import core

_OUT_OF_MEMORY, _LAUNCH_FAILURE = 2, 719


def linear():
    return skinny_linear(torch.randn(2, 64).bfloat16(), torch.randn(9, 64).bfloat16(), None)


def conv_backward():
    """Takes scratch memory and makes two launches."""
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(3, 8, 40), (8, 4)])
    causal_conv1d_fn(x, weight).backward(torch.randn_like(x))


def recorded(machine, work, ordinal):
    with machine.computing_on(machine.devices["hip"][0]):
        return hip.Replay(work, ordinal)


@pytest.fixture
def last_device(machine):
    """A second card of the first one's kind, which nothing else computes on."""
    if not machine.devices["hip"]:
        pytest.skip("needs a simulated AMD card")
    return len(machine.devices["hip"]) - 1


def test_a_call_runs_on_its_tensors_device_and_stream(machine, last_device):
    replay = recorded(machine, linear, last_device)
    with hip.side_stream(0) as others, hip.side_stream(last_device) as own:
        replay.launch()
        assert hip.current_device() == 0
        hip.call("hipStreamSynchronize", others)
        assert not replay.is_done()
        hip.call("hipStreamSynchronize", own)
        assert replay.is_done()


def test_another_thread_gets_its_own_device_back(machine, last_device):
    replay, seen = recorded(machine, linear, 0), []

    def work():
        with hip.on_device(last_device):
            replay.launch()
            seen.append(hip.current_device())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [last_device]
    assert replay.is_done()


def test_a_thread_without_a_cuda_context_keeps_the_first_gpus(machine):
    """cuBLAS, which may come next on one of autograd's threads, warns if it finds none."""
    if not machine.devices["cuda"]:
        pytest.skip("needs a simulated NVIDIA card")
    before, after = ctypes.c_void_p(), ctypes.c_void_p()

    def work():
        machine.cuda.cuCtxGetCurrent(ctypes.byref(before))
        with machine.computing_on(machine.devices["cuda"][0]):
            linear()
        machine.cuda.cuCtxGetCurrent(ctypes.byref(after))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert before.value is None
    assert after.value is not None


def test_tensors_on_two_devices_are_refused(machine, last_device):
    replay = recorded(machine, linear, 0)
    replay.arguments[1] = hip.RocmTensor(replay.expected[1], last_device)
    with pytest.raises(ValueError, match=rf"weight must be on \w+:0.*{last_device}"):
        replay.launch()


def test_a_first_call_may_come_during_capture(machine, last_device):
    replay = recorded(machine, conv_backward, last_device)
    with hip.side_stream(last_device) as stream:
        graph = hip.capture(stream, replay.launch)
        hip.call("hipStreamSynchronize", stream)
        assert not replay.is_done()
        hip.call("hipGraphLaunch", graph, stream)
        hip.call("hipStreamSynchronize", stream)
    assert replay.is_done()


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (_LAUNCH_FAILURE, RuntimeError, "hipModuleLaunchKernel.*719.*skinny_linear"),
        (_OUT_OF_MEMORY, MemoryError, "hipMalloc"),
    ],
)
def test_a_failed_call_leaves_nothing_behind(machine, last_device, status, error, message):
    replay = recorded(machine, linear, 0)
    allocations = core().am_sim_count_allocations()
    core().am_sim_fail_once(status)
    with machine.computing_on(machine.devices["hip"][0]), pytest.raises(error, match=message):
        linear()
    assert core().am_sim_count_allocations() <= allocations
    assert hip.library().hipGetLastError() == 0, "torch would take the error for its own"
    replay.launch()
    assert replay.is_done()
