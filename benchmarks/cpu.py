"""The CPU path beside transformers' torch fallback, in float32, on one thread and on several.

python -m benchmarks.cpu [--threads 2] [--json FILE]
"""

import argparse
import functools
import importlib
import inspect
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from anymamba._cli import system, workloads
from anymamba._cli.calls import Call, duration
from benchmarks.harness import with_backward

METHOD = (
    "The least wall time of calls repeated for two seconds, and twice at least. "
    "The peak is the rate of torch's float32 matrix product on as many threads, by the faster of "
    "its BLAS and oneDNN. Counted are 18 operations for each state element of the scan, 12 of them "
    "its exponential; 4 for each of the chunk scan's; and 28 for each output of the convolution, "
    "20 of them its silu."
)


def least_seconds(call: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    times: list[float] = []
    while len(times) < 2 or sum(times) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_rate(threads: int) -> float:
    """Operations a second. On AMD's cores, torch's BLAS alone reaches under half of it."""
    side = 1024
    squares = [torch.randn(side, side)]
    if torch.backends.mkldnn.is_available():
        squares.append(squares[0].to_mkldnn())
    products = (functools.partial(torch.nn.functional.linear, each, each) for each in squares)
    return 2 * side**3 / min(least_seconds(product, threads) for product in products)


def fallback(model: str, name: str, call: Call) -> Callable[[], object]:
    """transformers' own code for ``call``, which its decorator would replace with ours."""
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    function = inspect.unwrap(getattr(module, name))
    arguments = iter(call.arguments.items())
    # Its first two arguments have other names.
    return functools.partial(function, next(arguments)[1], next(arguments)[1], **dict(arguments))


def cases() -> Iterator[tuple[Call, Callable[[], object], int]]:
    """Each call, transformers' version of it, and its count of arithmetic operations."""
    draw = workloads.Inputs(torch.device("cpu"), torch.float32)
    call = workloads.selective_scan(draw, 1, 1536, 2048)
    yield call, fallback("mamba", "mamba_selective_scan", call), 18 * 1536 * 2048 * 16
    call = workloads.chunk_scan(draw, 1, 2048, 24)
    call.arguments["chunk_size"] = 256
    yield call, fallback("mamba2", "mamba2_chunk_scan", call), 4 * 2048 * 24 * 64 * 128
    call = workloads.causal_conv1d(draw, 1, 4352, 2048, channel_last=True)
    yield call, fallback("mamba2", "causal_conv1d_fn", call), 28 * 4352 * 2048


def measure(call: Call, theirs: Callable[[], Any], threads: int) -> dict[str, float]:
    ours = functools.partial(call.function, **call.arguments)
    training = with_backward(ours, [call.arguments[name] for name in call.leaves])
    with torch.no_grad():
        torch.testing.assert_close(ours(), theirs(), rtol=1e-2, atol=1e-2)
        seconds = {
            "forward_one_thread": least_seconds(ours, 1),
            "forward": least_seconds(ours, threads),
            "transformers": least_seconds(theirs, threads),
        }
    return seconds | {"backward": least_seconds(training, threads) - seconds["forward"]}


def markdown(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['cpu']}, {report['threads']} threads, peak {report['peak'] / 1e9:.0f} GFLOP/s"
    yield f"load average at the start and the end: {report['load']}\n"
    yield "| operator | forward | transformers | one thread | backward | share of peak |"
    yield "|---|---:|---:|---:|---:|---:|"
    for row in report["results"]:
        own = row["forward"]
        others = (row[name] for name in ("transformers", "forward_one_thread", "backward"))
        cells = [f"{duration(seconds)} ({seconds / own:.1f}x)" for seconds in others]
        share = f"{row['operations'] / own / report['peak']:.0%}"
        yield f"| {' | '.join([row['operator'], duration(own), *cells, share])} |"


def _load() -> float | None:
    return round(os.getloadavg()[0], 1) if hasattr(os, "getloadavg") else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    load, peak = _load(), peak_rate(options.threads)
    results = [
        {"operator": call.name, "shape": call.shape, "operations": operations}
        | measure(call, theirs, options.threads)
        for call, theirs, operations in cases()
    ]
    versions = {
        name: importlib.import_module(name).__version__ for name in ("torch", "transformers")
    }
    report = {
        "versions": system.versions() | versions,
        "cpu": system.cpu(),
        "threads": options.threads,
        "load": [load, _load()],
        "method": METHOD,
        "peak": peak,
        "results": results,
    }
    print("\n".join(markdown(report)))
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
