"""One layer's training step, eager, under bfloat16 autocast. Host time counts here.

python -m benchmarks.layers [--library NAME]
"""

import argparse
import functools
import importlib
import statistics
import time

import torch
from torch import nn

from benchmarks.harness import Call, host_microseconds, libraries, peak_bytes

# Layer, d_model, batch and seqlen.
ROWS = [("Mamba", 768, 8, 2048), ("Mamba2", 2048, 1, 2048), ("Mamba2", 2048, 8, 2048)]


def make_step(layer: nn.Module, dim: int, batch: int, seqlen: int) -> Call:
    """Forward and backward, to the input and every parameter."""
    x = torch.randn(batch, seqlen, dim, device="cuda", requires_grad=True)
    dout = torch.randn_like(x, dtype=torch.bfloat16)
    inputs = [x, *layer.parameters()]

    def step() -> object:
        with torch.autocast("cuda", torch.bfloat16):
            out = layer(x)
        return torch.autograd.grad(out, inputs, dout)

    return step


def wall_milliseconds(step: Call, steps: int = 10, repeats: int = 5) -> float:
    """The median time a step, over runs of ``steps`` that end when the GPU does."""

    def run() -> None:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()

    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / steps * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    installed = [library.name for library in libraries()]
    parser.add_argument("--library", choices=installed, help="default: all that are installed")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(torch.cuda.get_device_name())
    for name, dim, batch, seqlen in ROWS:
        for library in [options.library] if options.library else installed:
            module = "anymamba.modules" if library == "anymamba" else "mamba_ssm"
            layer = getattr(importlib.import_module(module), name)(dim, device="cuda")
            make = functools.partial(make_step, layer, dim, batch, seqlen)
            wall, host = wall_milliseconds(make()), host_microseconds(make(), calls=3) / 1e3
            figures = f"{wall:.2f} ms a step, {host:.2f} ms on the host"
            peak = f"{peak_bytes(make) / 1e6:.0f} MB at its peak"
            print(f"{name}({dim}), {batch} x {seqlen}, {library}: {figures}, {peak}", flush=True)


if __name__ == "__main__":
    main()
