"""How the package drives HIP, against the test double: devices, streams, capture and failures."""

import ctypes
import threading

import pytest
import torch

from anymamba import _core, causal_conv1d_fn
from anymamba._ops.skinny_linear import skinny_linear
from tests.support import hip

from .machine import core

_GLOBAL_CAPTURE = 0
_OUT_OF_MEMORY, _LAUNCH_FAILURE = 2, 719


def linear():
    return skinny_linear(torch.randn(2, 64).bfloat16(), torch.randn(9, 64).bfloat16(), None)


def conv_backward():
    """Takes scratch memory and makes two launches."""
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(3, 8, 40), (8, 4)])
    causal_conv1d_fn(x, weight).backward(torch.randn_like(x))


class Replay:
    """The last native call that ``work`` makes on the first card, again on `RocmTensor`s."""

    def __init__(self, machine, work, ordinal):
        run = _core.run

        def record(operator, caller, arguments, dispatched):
            self.operator, self.expected = operator, arguments
            self.arguments = [
                hip.RocmTensor(value, ordinal) if torch.is_tensor(value) else value
                for value in arguments
            ]
            return run(operator, caller, arguments, dispatched)

        with pytest.MonkeyPatch.context() as patch, machine.computing_on(machine.devices["hip"][0]):
            patch.setattr(_core, "run", record)
            work()

    def launch(self):
        _core.run(self.operator, "replay", tuple(self.arguments), True)

    def is_done(self):
        pairs = zip(self.arguments, self.expected, strict=True)
        return all(ours.cpu().equal(theirs) for ours, theirs in pairs if torch.is_tensor(theirs))


@pytest.fixture
def last_device(machine):
    """A second card of the first one's kind, which nothing else computes on."""
    if not machine.devices["hip"]:
        pytest.skip("needs a simulated AMD card")
    return len(machine.devices["hip"]) - 1


def test_a_call_runs_on_its_tensors_device_and_stream(machine, last_device):
    replay = Replay(machine, linear, last_device)
    with hip.side_stream(0) as others, hip.side_stream(last_device) as own:
        replay.launch()
        assert hip.current_device() == 0
        hip.call("hipStreamSynchronize", others)
        assert not replay.is_done()
        hip.call("hipStreamSynchronize", own)
        assert replay.is_done()


def test_another_thread_gets_its_own_device_back(machine, last_device):
    replay, seen = Replay(machine, linear, 0), []

    def work():
        with hip.on_device(last_device):
            replay.launch()
            seen.append(hip.current_device())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [last_device]
    assert replay.is_done()


def test_tensors_on_two_devices_are_refused(machine, last_device):
    replay = Replay(machine, linear, 0)
    replay.arguments[1] = hip.RocmTensor(replay.expected[1], last_device)
    with pytest.raises(ValueError, match=rf"weight must be on \w+:0.*{last_device}"):
        replay.launch()


def test_a_first_call_may_come_during_capture(machine, last_device):
    replay, graph = Replay(machine, conv_backward, last_device), ctypes.c_void_p()
    with hip.side_stream(last_device) as stream:
        hip.call("hipStreamBeginCapture", stream, _GLOBAL_CAPTURE)
        try:
            replay.launch()
        finally:
            hip.call("hipStreamEndCapture", stream, ctypes.byref(graph))
        hip.call("hipStreamSynchronize", stream)
        assert not replay.is_done()
        hip.call("hipGraphLaunch", hip.create("hipGraphInstantiate", graph, None, None, 0), stream)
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
    replay = Replay(machine, linear, 0)
    allocations = core().am_sim_count_allocations()
    core().am_sim_fail_once(status)
    with machine.computing_on(machine.devices["hip"][0]), pytest.raises(error, match=message):
        linear()
    assert core().am_sim_count_allocations() <= allocations
    assert hip.library().hipGetLastError() == 0, "torch would take the error for its own"
    replay.launch()
    assert replay.is_done()
