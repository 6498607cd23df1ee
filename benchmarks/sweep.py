"""The two scans away from their usual shapes: one thing changed at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import scan, ssd
from benchmarks.harness import Case, Library

_DTYPES: list[dict[str, Any]] = [{"dtype": torch.float16}, {"dtype": torch.float32}]
_BOTH: list[dict[str, Any]] = [
    *_DTYPES,
    *({"dstate": dstate} for dstate in (8, 64, 256)),
    {"ngroups": 8},
    {"seqlen": 2047},
    {"batch": 256, "seqlen": 49},
]


def cases(library: Library) -> Iterator[Case]:
    images = {"batch": 32, "dim": 384, "seqlen": 3136}
    vision = {"dstate": 1, "ngroups": 4, "dtype": torch.float32}
    few_states: list[dict[str, Any]] = [
        {"dstate": 4},
        {"dstate": 1},
        {"seqlen": 2047, "dstate": 1},
        {"batch": 32, "seqlen": 196, **vision},
        {**images, "batch": 1, **vision},
    ]
    for change in [*_BOTH, images, *few_states, {"channel_last": True}]:
        yield from scan.cases_of(library, **{"batch": 8, "dim": 1536, "seqlen": 2048, **change})
    few_heads = {"batch": 1, "seqlen": 16384, "nheads": 16}
    for change in [*_BOTH, {"nheads": 128}, few_heads, {"gated": True}]:
        yield from ssd.cases_of(library, **{"batch": 8, "seqlen": 2048, **change})
