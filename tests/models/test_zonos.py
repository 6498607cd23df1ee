"""The way Zonos builds and drives its hybrid backbone, at a small size."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mamba_ssm.models.mixer_seq_simple import create_block
from mamba_ssm.ops.triton.layer_norm import layer_norm_fn
from tests.support.accuracy import assert_near
from tests.support.layers import exact_copy, randomised, reference_stack

DIM, PROMPT, STEPS = 32, 6, 3
ATTENTION = {"causal": True, "num_heads": 4, "num_heads_kv": 1, "rotary_emb_dim": 8}
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            create_block(
                d_model=DIM,
                d_intermediate=0 if index else 64,
                ssm_cfg={"layer": "Mamba2"},
                layer_idx=index,
                attn_layer_idx=[0],
                attn_cfg=ATTENTION | {"qkv_proj_bias": False, "out_proj_bias": False},
                fused_add_norm=True,
            )
            for index in range(2)
        )
        self.norm = nn.LayerNorm(DIM)

    def forward(self, x, params=None):
        residual = None
        for block in self.blocks:
            x, residual = block(x, residual, params)
        return layer_norm_fn(x, self.norm.weight, self.norm.bias, residual, eps=self.norm.eps)


def decode(device, dtype, prepare_step):
    """Decodes with the step that ``prepare_step`` gives, and holds that against a full pass."""
    model = randomised(Backbone()).to(device, dtype)
    x = torch.randn(2, PROMPT + STEPS, DIM).to(device, dtype)
    wide = exact_copy(model)
    expected = reference_stack(wide.blocks, wide.norm, x.cpu().double())
    with torch.inference_mode():
        with torch.device(device):
            caches = [block.allocate_inference_cache(2, 16, dtype=dtype) for block in model.blocks]
            params = SimpleNamespace(
                max_seqlen=16,
                seqlen_offset=0,
                key_value_memory_dict=dict(enumerate(caches)),
                lengths_per_sample=torch.zeros(2, dtype=torch.int32),
            )
        step = prepare_step(model, params, x[:, :1].clone())
        params.seqlen_offset = 0
        outputs = [model(x[:, :PROMPT], params)]
        # As in a captured graph, the offset stays where it is from here on.
        params.seqlen_offset = PROMPT
        for position in range(PROMPT, PROMPT + STEPS):
            params.lengths_per_sample.fill_(position)
            outputs.append(step(x[:, position : position + 1].contiguous()))
        decoded = torch.cat(outputs, 1)
        assert_near(decoded, model(x), limit=LIMITS[dtype])
    assert_near(decoded[:, PROMPT:], expected[:, PROMPT:], limit=LIMITS[dtype])


@pytest.mark.parametrize("dtype", LIMITS)
def test_cached_decoding_equals_a_full_pass(device, dtype):
    decode(device, dtype, lambda model, params, _: lambda token: model(token, params))


@pytest.mark.large
def test_compiled_decoding(device):
    def compiled(model, params, _):
        step = torch.compile(model, dynamic=True, fullgraph=True, backend="aot_eager")
        return lambda token: step(token, params)

    decode(device, torch.float32, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", LIMITS)
def test_decoding_from_a_graph(device, dtype):
    def captured(model, params, token):
        params.seqlen_offset = 1
        model(token, params)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = model(token, params)

        def replay(new):
            token.copy_(new)
            graph.replay()
            return out.clone()

        return replay

    decode(device, dtype, captured)
