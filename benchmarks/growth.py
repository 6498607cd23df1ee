"""Time and peak memory of a training call for each token, from the usual length to a million.

python -m benchmarks.growth [--dim 1536]
"""

import argparse
import re
import time
from pathlib import Path

import torch

from anymamba._cli import workloads
from anymamba._cli.calls import Call
from benchmarks.harness import with_backward

LENGTHS = (2048, 20480, 1 << 20)


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) << 10 if found else 0


def measure(call: Call, device: torch.device) -> tuple[float, int]:
    """After a warm-up, the least of two calls' seconds and the bytes that one holds."""
    on_gpu = device.type == "cuda"
    leaves = [call.arguments[name] for name in call.leaves]
    step = with_backward(lambda: call.function(**call.arguments), leaves)
    step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")
    before = torch.cuda.memory_allocated() if on_gpu else _resident("VmRSS")
    times = []
    for _ in range(2):
        start = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else _resident("VmHWM")
    return min(times), peak - before


def _lengthened(call: Call, axis: int, seqlen: int) -> Call:
    """``call`` with its tokens repeated, which is much faster than drawing them all."""
    for name, value in call.arguments.items():
        if getattr(value, "ndim", 0) > 2:
            copies = [value.detach()] * (seqlen // LENGTHS[0])
            call.arguments[name] = torch.cat(copies, axis).requires_grad_()
    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dim", type=int, default=1536, help="channels, a multiple of 64")
    dim = parser.parse_args().dim
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    draw = workloads.Inputs(device, torch.bfloat16)
    operators = [
        (lambda: workloads.causal_conv1d(draw, 1, dim, LENGTHS[0]), 2),
        (lambda: workloads.selective_scan(draw, 1, dim, LENGTHS[0]), 2),
        (lambda: workloads.chunk_scan(draw, 1, LENGTHS[0], dim // 64), 1),
    ]
    print(f"{device}, bfloat16, batch 1, {dim} channels, forward and backward, for each token\n")
    print(f"| operator | {' | '.join(f'{seqlen:,} tokens' for seqlen in LENGTHS)} |")
    print("|---|" + "---:|" * len(LENGTHS))
    for make, axis in operators:
        cells = []
        for seqlen in LENGTHS:
            seconds, peak = measure(_lengthened(make(), axis, seqlen), device)
            cells.append(f"{seconds / seqlen * 1e9:,.0f} ns, {peak / seqlen:,.0f} B")
        print(f"| `{make().name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
