"""One layer's training step, eager, under bfloat16 autocast. Host time counts here.

python -m benchmarks.layers [--library upstream]
"""

import argparse
import importlib
import statistics
import time

import torch
from torch import nn

from benchmarks.harness import Call, host_microseconds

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
    parser.add_argument("--library", choices=["anymamba", "upstream"], default="anymamba")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    ours = options.library == "anymamba"
    package = importlib.import_module("anymamba.modules" if ours else "mamba_ssm")
    if not ours and package.Mamba.__module__.startswith("anymamba"):
        parser.error("upstream's mamba-ssm is not installed")
    print(f"{torch.cuda.get_device_name()}, {options.library}")
    for name, dim, batch, seqlen in ROWS:
        step = make_step(getattr(package, name)(dim, device="cuda"), dim, batch, seqlen)
        wall, host = wall_milliseconds(step), host_microseconds(step, calls=3) / 1e3
        print(f"{name}({dim}), {batch} x {seqlen}: {wall:.2f} ms a step, {host:.2f} ms on the host")


if __name__ == "__main__":
    main()
