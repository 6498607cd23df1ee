"""``anymamba selftest``."""

from __future__ import annotations

import argparse
import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from anymamba import _core
from anymamba._cli import packs, system
from anymamba._cli.options import add_processor

if TYPE_CHECKING:
    from anymamba._cli.calls import Call
    from anymamba._cli.processor import Processor

HELP = "check every operator, forward and backward, against float64"


def configure(parser: argparse.ArgumentParser) -> None:
    add_processor(parser)


def run(options: argparse.Namespace) -> int:
    from anymamba._cli.processor import choose
    from anymamba._cli.selftest_cases import cases

    processor = choose(options.backend, options.gpu, stage_unasked=True)
    print(f"Testing {processor}\n", flush=True)
    start, count, failures = time.perf_counter(), 0, []
    with processor.in_use(), _poisoned_outputs():
        for call in cases(processor.device):
            count += 1
            title = f"{call.name} {str(call.dtype).removeprefix('torch.')} ({call.shape})"
            # Printed first, to name the case if a driver hangs or aborts.
            print(f"{title:96}", end=" ", flush=True)
            passed, detail = _check(call)
            print(f"{'ok' if passed else 'FAILED'}, {detail}", flush=True)
            if not passed:
                failures.append(f"{title}: {detail}")
    verdict = "FAILED" if failures else "passed"
    seconds = time.perf_counter() - start
    result = f"{verdict}: {count - len(failures)} of {count} cases are right, in {seconds:.1f} s"
    print("\nTo report this, paste:\n\n```")
    for label, text in [
        *_facts(processor),
        ("result", result),
        *(("failure", f) for f in failures),
    ]:
        print(f"{label + ':':11}{text}")
    print("```")
    return 1 if failures else 0


@contextlib.contextmanager
def _poisoned_outputs() -> Iterator[None]:
    """In its deterministic mode torch fills new tensors with NaN, so an unwritten value shows."""
    import torch

    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public switch also imports Inductor, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*[Dd]eterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


def _check(call: Call) -> tuple[bool, str]:
    import torch

    try:
        error = call.worst_error(torch.device("cpu"))
    except Exception as fault:  # Whatever it is, it belongs in the report, with the other cases.
        return False, f"{type(fault).__name__}: {fault}"
    return error.is_allowed, str(error)


def _facts(processor: Processor) -> Iterator[tuple[str, str]]:
    import torch

    yield from system.versions().items()
    yield "torch", torch.__version__
    yield "device", str(processor)
    if processor.runtime and processor.target:
        yield "runtime", processor.runtime
        try:
            digest = packs.digest(packs.code_objects(packs.targets()[processor.target]))
        except RuntimeError as error:
            digest = str(error)
        launched = len(_core.loaded_kernels(processor.backend, processor.ordinal))
        yield "kernels", f"{processor.target} ({digest}), {launched} launched"
    yield from (("set", f"{name}={value}") for name, value in system.environment().items())
