"""Tensors that arrive as ROCm torch's do, on any HIP device: run with ANYMAMBA_HOST_BACKEND=hip."""

import pytest
import torch

from anymamba import _core, causal_conv1d_fn, causal_conv1d_update
from tests.support import hip

pytestmark = pytest.mark.tiny


def conv_update():
    causal_conv1d_update(torch.randn(2, 8), torch.randn(2, 8, 4), torch.randn(8, 4))


def conv_backward():
    """Takes scratch memory and makes three launches."""
    shapes = {"x": (1, 2, 9), "weight": (2, 4), "initial_states": (1, 2, 3)}
    out = causal_conv1d_fn(
        **{name: torch.randn(s, requires_grad=True) for name, s in shapes.items()}
    )
    out.backward(torch.randn_like(out))


@pytest.fixture(params=[conv_update, conv_backward])
def replay(request, device, backend):
    if (device.type, backend) != ("cpu", "hip"):
        pytest.skip("needs ANYMAMBA_HOST_BACKEND=hip and --device cpu")
    return hip.Replay(request.param)


def test_a_call_on_a_side_stream(replay):
    with hip.side_stream() as stream:
        assert not replay.is_done()
        replay.launch()
        hip.call("hipStreamSynchronize", stream)
        assert replay.is_done()


def is_hip_5_2():
    return _core.describe_backend("hip")["version"] == "5.2"


def test_a_runtime_that_would_drop_our_launches_refuses_capture(replay):
    if not is_hip_5_2():
        pytest.skip("needs HIP 5.2")
    with hip.side_stream() as stream:
        with pytest.raises(RuntimeError, match=r"graph capture needs ROCm 5\.3"):
            hip.capture(stream, replay.launch)
        hip.call("hipStreamSynchronize", stream)
        assert not replay.is_done()
        replay.launch()
        hip.call("hipStreamSynchronize", stream)
        assert replay.is_done()


def test_a_captured_call_runs_when_its_graph_does(replay):
    if is_hip_5_2():
        pytest.skip("needs HIP 5.3 or later")
    with hip.side_stream() as stream:
        graph = hip.capture(stream, replay.launch)
        hip.call("hipStreamSynchronize", stream)
        assert not replay.is_done()
        hip.call("hipGraphLaunch", graph, stream)
        hip.call("hipStreamSynchronize", stream)
        assert replay.is_done()
