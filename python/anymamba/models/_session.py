"""Feeding a model its tokens through the cache, eagerly or from a captured graph."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from anymamba.models.inference_params import InferenceParams


class Session:
    """One batch's cache."""

    def __init__(self, batch: int, max_length: int) -> None:
        self.params = InferenceParams(max_length, batch)

    def feed(self, model: nn.Module, tokens: Tensor) -> Tensor:
        """Append ``(batch, count)`` tokens, and return the last one's logits."""
        offset = self.params.seqlen_offset
        logits = self._step(model, tokens, offset) if offset else self._run(model, tokens, None)
        self.params.seqlen_offset += tokens.shape[1]
        return logits

    def _step(self, model: nn.Module, tokens: Tensor, position: int) -> Tensor:
        return self._run(model, tokens, torch.full_like(tokens, position))

    def _run(self, model: nn.Module, tokens: Tensor, positions: Tensor | None) -> Tensor:
        out = model(tokens, position_ids=positions, inference_params=self.params, num_last_tokens=1)
        logits: Tensor = out.logits
        return logits[:, -1]


class GraphSession(Session):
    """A session whose one-token step is a CUDA or HIP graph. It holds no reference to the model."""

    def __init__(self, model: Any, batch: int, max_length: int, device: torch.device) -> None:
        super().__init__(batch, max_length)
        self._tokens = torch.zeros(batch, 1, device=device, dtype=torch.long)
        self._lengths = torch.zeros(batch, device=device, dtype=torch.int32)
        self.params.key_value_memory_dict = model.allocate_inference_cache(batch, max_length)
        self.params.lengths_per_sample = self._lengths
        self.params.seqlen_offset = 1
        self._graph = torch.cuda.CUDAGraph()

        # Autocast's copies of the weights die with its context, so the graph must make its own.
        autocast = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled(), False
        )
        with torch.cuda.device(device), autocast:
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            stream.wait_stream(torch.cuda.current_stream())
            # Libraries set themselves up on their first call, which capture forbids. The prompt
            # overwrites what this step leaves in the cache.
            with torch.cuda.stream(stream):
                self._run(model, self._tokens, self._lengths[:, None].long())
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._logits = self._run(model, self._tokens, self._lengths[:, None].long())
            torch.cuda.current_stream().wait_stream(stream)

    def _step(self, model: nn.Module, tokens: Tensor, position: int) -> Tensor:
        self._tokens.copy_(tokens)
        self._lengths.fill_(position)
        self._graph.replay()
        return self._logits.clone()


# Beside the models, not on them, which leaves them fit for deepcopy and pickle.
_graphs: WeakKeyDictionary[nn.Module, tuple[Hashable, GraphSession]] = WeakKeyDictionary()


@contextmanager
def open_session(
    model: nn.Module, batch: int, max_length: int, device: torch.device, graph: bool
) -> Iterator[Session]:
    """An empty session. A model's last graph is used again while it still fits."""
    if not graph or device.type != "cuda":
        yield Session(batch, max_length)
        return
    signature = (batch, device, _captured_facts(model))
    # Taken out while in use, so that another thread captures its own.
    known, session = _graphs.pop(model, (None, None))
    if session is None or known != signature or session.params.max_seqlen < max_length:
        del session
        session = GraphSession(model, batch, max_length, device)
    session.params.reset(session.params.max_seqlen, batch)
    yield session
    _graphs[model] = (signature, session)


def _captured_facts(model: nn.Module) -> Hashable:
    """What a graph fixes for good. The weights' values are not among it."""
    tensors = chain(model.parameters(), model.buffers())
    return (
        torch.is_autocast_enabled(),
        torch.get_autocast_dtype("cuda"),
        tuple((tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in tensors),
        tuple(
            (id(module), *module._forward_hooks, *module._forward_pre_hooks, *_settings(module))
            for module in model.modules()
        ),
    )


def _settings(module: nn.Module) -> Iterator[object]:
    """Plain attributes, such as ``training`` and the switch that turns an adapter off."""
    return (value for value in vars(module).values() if isinstance(value, (int, float, str)))
