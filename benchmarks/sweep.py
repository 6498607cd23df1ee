"""The scans and the convolution away from their usual shapes: one thing changed at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import conv, scan, ssd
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
    few_channels: list[dict[str, Any]] = [
        {"batch": 1, "dim": 256, "seqlen": 16384},
        {"batch": 1, "dim": 384, "seqlen": 1025},
        {"batch": 64, "dim": 16, "seqlen": 512, "dstate": 64},
    ]
    for change in [*_BOTH, images, *few_states, *few_channels, {"channel_last": True}]:
        yield from scan.cases_of(library, **{"batch": 8, "dim": 1536, "seqlen": 2048, **change})
    few_heads = {"batch": 1, "seqlen": 16384, "nheads": 16}
    for change in [*_BOTH, {"nheads": 128}, few_heads, {"gated": True}]:
        yield from ssd.cases_of(library, **{"batch": 8, "seqlen": 2048, **change})
    yield from conv.cases_of(library, (64, 768, 197))
    yield from conv.cases_of(library, (1, 4352, 256))
    yield from conv.cases_of(library, (8, 1536, 2048), width=2)
    yield from conv.cases_of(library, (8, 1536, 2048), dtype=torch.float32)
