"""Small layers of width 16 that between them use every option."""

from functools import partial

from anymamba.modules import MHA, Mamba, Mamba2, Mamba2Simple
from tests.support.layers import randomised

DIM = 16
_MAMBA2 = {"d_state": 8, "headdim": 8, "layer_idx": 0}
_ATTENTION = {"causal": True, "layer_idx": 0}

CACHED = {
    "mamba": partial(Mamba, layer_idx=0),
    "mamba-options": partial(
        Mamba, d_state=5, d_conv=6, expand=1.5, dt_rank=3, conv_bias=False, bias=True, layer_idx=0
    ),
    "mamba2": partial(Mamba2, **_MAMBA2),
    "mamba2-grouped": partial(
        Mamba2, ngroups=2, D_has_hdim=True, norm_before_gate=True, bias=True, **_MAMBA2
    ),
    "mamba2-limited": partial(
        Mamba2, d_ssm=24, rmsnorm=False, d_conv=1, dt_limit=(0.02, 0.03), chunk_size=5, **_MAMBA2
    ),
    "attention": partial(
        MHA, num_heads=4, num_heads_kv=2, head_dim=8, rotary_emb_dim=8, **_ATTENTION
    ),
    "attention-options": partial(
        MHA,
        num_heads=2,
        mlp_dim=10,
        softmax_scale=0.7,
        d_conv=4,
        rotary_emb_dim=4,
        rotary_emb_base=50,
        rotary_emb_interleaved=True,
        **_ATTENTION,
    ),
    "attention-wide": partial(MHA, num_heads=1, head_dim=260, rotary_emb_dim=8, **_ATTENTION),
}
ALL = CACHED | {
    "simple": partial(Mamba2Simple, ngroups=2, learnable_init_states=True, **_MAMBA2),
    "attention-both-ways": partial(MHA, num_heads=2, qkv_proj_bias=False),
}


def build(name, device, **options):
    return randomised(ALL[name](DIM, **options)).to(device)
