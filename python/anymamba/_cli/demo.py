"""``anymamba demo``."""

import argparse

from anymamba._cli.options import add_processor, positive

HELP = "run the conv and the scan at Mamba-130M's sizes, check them, and time them beside torch"

_DIM = 1536
_SECONDS_PER_TIMING = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    add_processor(parser)
    parser.add_argument("--seqlen", type=positive, help="default: 2048 on a GPU, 256 on a CPU")


def run(options: argparse.Namespace) -> int:
    import torch

    from anymamba import __version__
    from anymamba._cli import workloads
    from anymamba._cli.calls import duration
    from anymamba._cli.processor import choose

    processor = choose(options.backend, options.gpu)
    seqlen = options.seqlen or (256 if processor.device.type == "cpu" else 2048)
    draw = workloads.Inputs(processor.device, torch.float32)
    print(f"anymamba {__version__}, torch {torch.__version__}\nDevice: {processor}", flush=True)
    is_right = True
    with processor.in_use():
        for workload in (workloads.causal_conv1d, workloads.selective_scan):
            call = workload(draw, 1, _DIM, seqlen)
            print(f"\n{call.name} ({call.shape}, float32)", flush=True)
            error = call.worst_error(processor.device)
            is_right &= error.is_allowed
            verdict = "ok" if error.is_allowed else "WRONG"
            print(f"  {'against float64':18}{verdict}, worst {error}", flush=True)
            for direction, backward in (("forward", False), ("forward+backward", True)):
                ours, plain = (
                    call.seconds(function, backward, processor.synchronize, _SECONDS_PER_TIMING)
                    for function in (call.function, call.reference)
                )
                times = f"{duration(ours)}, plain torch {duration(plain)}"
                print(f"  {direction:18}{times}: speed-up {plain / ours:.1f}x", flush=True)
    if not is_right:
        print("\nA result is wrong. Please report the output of `anymamba selftest`.")
    return 0 if is_right else 1
