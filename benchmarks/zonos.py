"""One decode step of Zonos's hybrid backbone at its full size, with random weights.

python -m benchmarks.zonos [--batch 2] [--cached 1000]
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

from anymamba import layer_norm_fn
from anymamba.models import InferenceParams, create_block
from benchmarks.harness import host_microseconds

DIM, LAYERS, MLP = 2048, 46, 8192
# Zonos makes room for 30 seconds of sound.
NEW_TOKENS = 2592
ATTENTION_LAYERS = range(0, LAYERS, 4)
ATTENTION = {
    "causal": True,
    "num_heads": 16,
    "num_heads_kv": 4,
    "rotary_emb_dim": 128,
    "qkv_proj_bias": False,
    "out_proj_bias": False,
}


def build() -> nn.ModuleList:
    """The backbone's blocks, in bfloat16 on the GPU."""
    return nn.ModuleList(
        create_block(
            DIM,
            MLP if index in ATTENTION_LAYERS else 0,
            {"layer": "Mamba2"},
            ATTENTION_LAYERS,
            ATTENTION,
            fused_add_norm=True,
            layer_idx=index,
            device="cuda",
            dtype=torch.bfloat16,
        )
        for index in range(LAYERS)
    ).bfloat16()


def make_step(blocks: nn.ModuleList, batch: int, cached: int) -> Callable[[], Tensor]:
    """A step on caches of random values, with ``cached`` tokens behind it."""
    params = InferenceParams(cached + NEW_TOKENS, batch, seqlen_offset=cached)
    params.lengths_per_sample = torch.full((batch,), cached, device="cuda", dtype=torch.int32)
    token = torch.randn(batch, 1, DIM, device="cuda", dtype=torch.bfloat16)
    weight, bias = torch.ones_like(token[0, 0]), torch.zeros_like(token[0, 0])

    @torch.no_grad()
    def step() -> Tensor:
        x, residual = token, None
        for block in blocks:
            x, residual = block(x, residual, params)
        return layer_norm_fn(x, weight, bias, residual, eps=1e-5)

    step()
    for cache in params.key_value_memory_dict.values():
        for state in cache:
            if state is not None:
                state.normal_()
    return step


def replay_milliseconds(step: Callable[[], Tensor], replays: int = 50) -> float:
    """The median replay of the step's graph. The weights are far larger than any cache."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    if not out.isfinite().all():
        raise RuntimeError("the step's result is not finite")
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(replays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--cached", type=int, default=1000, help="tokens already in the cache")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    blocks = build()
    step = make_step(blocks, options.batch, options.cached)
    replay, size = replay_milliseconds(step), sum(p.nbytes for p in blocks.parameters())
    print(
        f"{torch.cuda.get_device_name()}, bfloat16, batch {options.batch}, {options.cached} cached"
    )
    print(
        f"from a graph: {replay:.3f} ms, which reads the weights at {size / replay / 1e9:.2f} TB/s"
    )
    print(f"eager, host time: {host_microseconds(step, calls=2, repeats=5) / 1e3:.1f} ms")


if __name__ == "__main__":
    main()
