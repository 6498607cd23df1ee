"""A small random model of each transformers family that calls our operators."""

import contextlib
from unittest import mock

import torch

from anymamba import _core
from tests.support.layers import randomised

CONV = {"causal_conv1d_fn", "causal_conv1d_update"}
MAMBA = CONV | {"selective_scan_fn", "selective_state_update"}
MAMBA2 = CONV | {"mamba_chunk_scan_combined", "selective_state_update"}

_COMMON = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2}
_ATTENTION = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
_HEADS = _ATTENTION | {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 8,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 8,
}
_DELTA = _ATTENTION | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}

# The model file's name: its classes' prefix, the functions it must reach, and its configuration.
FAMILIES = {
    "mamba": ("Mamba", MAMBA, {}),
    "falcon_mamba": ("FalconMamba", MAMBA, {}),
    "jamba": (
        "Jamba",
        MAMBA,
        _ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    ),
    "zamba": (
        "Zamba",
        MAMBA,
        _ATTENTION | {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
    ),
    "mamba2": (
        "Mamba2",
        MAMBA2,
        {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    ),
    "bamba": ("Bamba", MAMBA2, _HEADS | {"attn_layer_indices": [1]}),
    "zamba2": (
        "Zamba2",
        MAMBA2,
        _ATTENTION
        | {"layers_block_type": ["mamba", "hybrid"], "mamba_d_state": 8, "chunk_size": 8}
        | {"use_mem_eff_path": True},
    ),
    "falcon_h1": ("FalconH1", MAMBA2, _HEADS | {"mamba_d_ssm": 64}),
    "granitemoehybrid": (
        "GraniteMoeHybrid",
        MAMBA2,
        _HEADS | {"layer_types": ["mamba", "attention"], "num_local_experts": 2},
    ),
    "nemotron_h": (
        "NemotronH",
        MAMBA2,
        _ATTENTION
        | {"layers_block_type": ["mamba", "attention"], "head_dim": 16, "chunk_size": 8}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2},
    ),
    "lfm2": ("Lfm2", CONV, _ATTENTION | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_next": ("Qwen3Next", CONV, _DELTA | {"mlp_only_layers": [0, 1]}),
    "qwen3_5": ("Qwen3_5", CONV, _DELTA),
}


def build(modeling, family, **options):
    """The family's language model, from its model file ``modeling``. The weights never vary."""
    prefix, _, settings = FAMILIES[family]
    kind = getattr(modeling, f"{prefix}ForCausalLM")
    config = kind.config_class(**_COMMON | settings | {"initializer_range": 0.1} | options)
    torch.manual_seed(0)
    return randomised(kind(config))


def _tokens(model):
    ids = torch.randint(3, 32, (2, 11), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def generate(model):
    """The logits of a prefill, and of three steps decoded from the cache."""
    ids = _tokens(model.eval())
    with torch.no_grad():
        prefill = model(ids).logits
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=4,
        max_new_tokens=4,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return {"prefill": prefill, "decode": torch.stack(out.logits[1:])}


def gradients(model, training=True):
    """The logits of a whole sequence, and the gradient of each parameter that has one."""
    ids = _tokens(model.train(training))
    model.zero_grad()
    out = model(ids, labels=ids, use_cache=False)
    out.loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": out.logits.detach()} | found


@contextlib.contextmanager
def entered():
    """Collects the public functions of ours that reach a native operator."""
    callers = set()

    def recorded(name):
        native = getattr(_core, name)

        def record(operator, caller, *rest):
            callers.add(caller)
            return native(operator, caller, *rest)

        return mock.patch.object(_core, name, record)

    with recorded("run"), recorded("run_into_new"):
        yield callers
