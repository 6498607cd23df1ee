"""How every benchmark measures, and what a benchmark is.

A benchmark module has ``cases(library) -> Iterator[Case]``, and takes its functions from the
``library`` that it is given, so that the same code times us and upstream.
"""

import dataclasses
import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], object]

_FLUSH_BYTES = 256 << 20
_GRAPH_MICROSECONDS = 2000
_GRAPH_BYTES = 8 << 30


@dataclasses.dataclass(frozen=True)
class Library:
    """The functions under test: ours, or those of the installed upstream packages."""

    name: str

    def function(self, upstream_path: str) -> Any:
        """The function that upstream has at a path such as ``causal_conv1d.causal_conv1d_fn``."""
        module, _, name = upstream_path.rpartition(".")
        return getattr(importlib.import_module("anymamba" if self.is_ours else module), name)

    @property
    def is_ours(self) -> bool:
        return self.name == "anymamba"


def libraries() -> list[Library]:
    """Ours, and upstream if it is installed: its packages then come before ours on the path."""
    specs = map(importlib.util.find_spec, ["mamba_ssm", "causal_conv1d"])
    has_upstream = all(spec is not None and "_dropin" not in str(spec.origin) for spec in specs)
    return [Library("anymamba"), *[Library("upstream")] * has_upstream]


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of results."""

    operator: str
    shape: str
    direction: str
    """``"forward"`` or ``"forward+backward"``."""
    make: Callable[[], Call]
    """Allocates new inputs, and returns a call on them that returns its outputs."""
    moved_bytes: int = 0
    """What the call must read and write at least."""
    exponentials: int = 0
    """The state's decay factors, which bound a scan that memory does not."""


def with_backward(forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor]) -> Call:
    """A call of ``forward`` and then of its backward pass to ``inputs``, which need gradients."""
    with torch.no_grad():
        dout = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs, dout)


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")


def _elapsed(run: Call) -> float:
    """Microseconds on the GPU, with nothing of the call's in the L2 cache."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _flush_buffer().zero_()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def _captured(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        return graph, [call() for call in calls]
    finally:
        graph.capture_end()


def gpu_microseconds(make: Callable[[], Call], replays: int = 15) -> float:
    """The median replay of a graph of 2 to 100 calls, each with its own inputs and outputs."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        before = torch.cuda.memory_allocated()
        first = make()
        first()
        graph, outputs = _captured([first])
        held = max(torch.cuda.memory_allocated() - before, 1)
        once = min(_elapsed(graph.replay) for _ in range(2))
        del graph, outputs

        count = max(2, min(100, int(_GRAPH_MICROSECONDS / once), _GRAPH_BYTES // held))
        calls = [first] + [make() for _ in range(count - 1)]
        graph, outputs = _captured(calls)
        median = statistics.median(_elapsed(graph.replay) for _ in range(replays))
        del graph, outputs
    torch.cuda.empty_cache()
    return median / count


def host_microseconds(call: Call, calls: int = 200, repeats: int = 7) -> float:
    """The time that one eager call keeps Python busy, not waiting for the GPU."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / calls * 1e6


def peak_bytes(make: Callable[[], Call]) -> int:
    """The most memory that one call holds beyond its inputs."""
    call = make()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
