"""``anymamba bench``."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anymamba._cli import system
from anymamba._cli.options import add_processor, positive

if TYPE_CHECKING:
    from anymamba._cli.calls import Call, Function
    from anymamba._cli.processor import Processor
    from anymamba._cli.workloads import Inputs

HELP = "time the operators on this machine, beside plain torch and any installed upstream"

Row = dict[str, Any]

_METHOD = "Median wall time of an eager call after warm-up, Python's share included."
_SECONDS_PER_TIMING = 0.3
_UPSTREAM_MODULES = {
    "causal_conv1d_fn": "causal_conv1d",
    "causal_conv1d_update": "causal_conv1d",
    "selective_scan_fn": "mamba_ssm.ops.selective_scan_interface",
    "mamba_chunk_scan_combined": "mamba_ssm.ops.triton.ssd_combined",
    "selective_state_update": "mamba_ssm.ops.triton.selective_state_update",
    "rmsnorm_fn": "mamba_ssm.ops.triton.layernorm_gated",
    "rms_norm_fn": "mamba_ssm.ops.triton.layer_norm",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_processor(parser)
    parser.add_argument("--batch", type=positive, help="default: 4 on a GPU, 1 on a CPU")
    parser.add_argument("--seqlen", type=positive, help="default: 2048 on a GPU, 256 on a CPU")
    parser.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="default: bfloat16 on a GPU, float32 on a CPU",
    )
    parser.add_argument(
        "--operator",
        action="append",
        choices=list(_UPSTREAM_MODULES),
        metavar="NAME",
        help=f"only this one of {', '.join(_UPSTREAM_MODULES)}; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="write JSON in place of Markdown")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write here; *.json implies --json"
    )


def run(options: argparse.Namespace) -> int:
    import torch

    from anymamba._cli.processor import choose
    from anymamba._cli.workloads import Inputs

    processor = choose(options.backend, options.gpu)
    if options.output:
        # A path that cannot be written should fail now, not after the timings.
        options.output.open("a").close()
    on_gpu = processor.device.type != "cpu"
    dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    batch, seqlen = (
        options.batch or (4 if on_gpu else 1),
        options.seqlen or (2048 if on_gpu else 256),
    )
    chosen = [
        make
        for name, make in _workloads(batch, seqlen)
        if not options.operator or name in options.operator
    ]
    rows: list[Row] = []
    with processor.in_use():
        for number, make in enumerate(chosen, 1):
            call = make(Inputs(processor.device, getattr(torch, dtype)))
            print(
                f"[{number}/{len(chosen)}] {call.name} ({call.shape})", file=sys.stderr, flush=True
            )
            rows += _measure(call, processor)
    report = {
        "machine": system.versions() | {"torch": str(torch.__version__), "device": str(processor)},
        "dtype": dtype,
        "method": _METHOD,
        "results": rows,
    }
    as_json = options.json or (options.output and options.output.suffix == ".json")
    text = json.dumps(report, indent=2) if as_json else "\n".join(_markdown(report))
    if options.output:
        options.output.write_text(text + "\n", encoding="utf-8")
        print(f"wrote {options.output}", file=sys.stderr)
    else:
        print(text)
    return 0


def _workloads(batch: int, seqlen: int) -> list[tuple[str, Callable[[Inputs], Call]]]:
    """One layer of Mamba-130M and one of Mamba2-130M."""
    from anymamba._cli import workloads as w

    return [
        ("causal_conv1d_fn", lambda draw: w.causal_conv1d(draw, batch, 1536, seqlen)),
        (
            "causal_conv1d_fn",
            lambda draw: w.causal_conv1d(draw, batch, 1792, seqlen, channel_last=True),
        ),
        ("selective_scan_fn", lambda draw: w.selective_scan(draw, batch, 1536, seqlen)),
        ("mamba_chunk_scan_combined", lambda draw: w.chunk_scan(draw, batch, seqlen, 24)),
        ("rmsnorm_fn", lambda draw: w.gated_norm(draw, batch * seqlen, 1536)),
        ("rms_norm_fn", lambda draw: w.residual_norm(draw, batch * seqlen, 768)),
        ("causal_conv1d_update", lambda draw: w.causal_conv1d_update(draw, batch, 1792)),
        ("selective_state_update", lambda draw: w.selective_state_update(draw, batch, 1536, 16)),
        (
            "selective_state_update",
            lambda draw: w.selective_state_update(draw, batch, 64, 128, nheads=24),
        ),
    ]


def _upstream(name: str) -> Function | None:
    """Imports on the first call, so that a broken install is a note beside its row."""
    module = _UPSTREAM_MODULES[name]
    if system.provider(module.partition(".")[0])["owner"] != "other":
        return None
    load = functools.cache(lambda: getattr(importlib.import_module(module), name))
    return lambda **arguments: load()(**arguments)


def _measure(call: Call, processor: Processor) -> Iterator[Row]:
    rivals = {"torch": call.reference, "upstream": _upstream(call.name)}
    for backward in (False, True) if call.leaves else (False,):
        timing = backward, processor.synchronize, _SECONDS_PER_TIMING
        seconds, notes = {"anymamba": call.seconds(call.function, *timing)}, {}
        for rival, function in rivals.items():
            try:
                if function is not None:
                    seconds[rival] = call.seconds(function, *timing)
            except Exception as error:  # Out of memory, or whatever upstream raises here.
                notes[rival] = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        yield {
            "operator": call.name,
            "shape": call.shape,
            "direction": "forward+backward" if backward else "forward",
            "seconds": seconds,
            "failures": notes,
        }


def _markdown(report: dict[str, Any]) -> Iterator[str]:
    from anymamba._cli.calls import duration

    def cell(row: Row, rival: str) -> str:
        if rival not in row["seconds"]:
            return "failed" if rival in row["failures"] else ""
        seconds = row["seconds"][rival]
        return f"{duration(seconds)} ({seconds / row['seconds']['anymamba']:.1f}x)"

    rows = report["results"]
    has_upstream = any("upstream" in row["seconds"] | row["failures"] for row in rows)
    rivals = ["torch", "upstream"] if has_upstream else ["torch"]
    yield "## anymamba bench\n"
    yield from (f"- {name}: {value}" for name, value in report["machine"].items())
    yield f"- dtype: {report['dtype']}\n"
    yield f"{report['method']} In brackets: how many times as long as anymamba.\n"
    yield f"| operator | shape | direction | anymamba | {' | '.join(rivals)} |"
    yield "|---|---|---|" + "---:|" * (1 + len(rivals))
    for row in rows:
        cells = [
            row["operator"],
            row["shape"],
            row["direction"],
            duration(row["seconds"]["anymamba"]),
        ]
        yield f"| {' | '.join(cells + [cell(row, rival) for rival in rivals])} |"
    failures = (f"\n{rival}: {why}" for row in rows for rival, why in row["failures"].items())
    yield from dict.fromkeys(failures)
