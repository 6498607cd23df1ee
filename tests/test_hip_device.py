"""Tensors that arrive as ROCm torch's do, on any HIP device: run with ANYMAMBA_HOST_BACKEND=hip."""

import pytest
import torch

from anymamba import causal_conv1d_fn, causal_conv1d_update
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


def test_a_captured_call_runs_when_its_graph_does(replay):
    with hip.side_stream() as stream:
        graph = hip.capture(stream, replay.launch)
        hip.call("hipStreamSynchronize", stream)
        assert not replay.is_done()
        hip.call("hipGraphLaunch", graph, stream)
        hip.call("hipStreamSynchronize", stream)
        assert replay.is_done()
