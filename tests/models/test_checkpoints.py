"""Upstream's state-dict keys, and the files that hold them."""

import json
import math
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import EntryNotFoundError
from torch.nn import functional as F

from anymamba.models import MambaConfig, MambaLMHeadModel, create_block
from anymamba.modules import MHA, Mamba, Mamba2, Mamba2Simple

pytestmark = pytest.mark.large


def shapes(module):
    return {name: tuple(value.shape) for name, value in module.state_dict().items()}


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.fixture
def model():
    ssm = {"layer": "Mamba2", "headdim": 8, "dt_limit": [0.0, math.inf]}
    return MambaLMHeadModel(MambaConfig(16, 0, 2, 30, ssm, [1], {"num_heads": 2}))


@pytest.fixture
def saved(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_mamba_keys():
    assert shapes(Mamba(40)) == {
        "A_log": (80, 16),
        "D": (80,),
        "in_proj.weight": (160, 40),
        "conv1d.weight": (80, 1, 4),
        "conv1d.bias": (80,),
        "x_proj.weight": (35, 80),
        "dt_proj.weight": (80, 3),
        "dt_proj.bias": (80,),
        "out_proj.weight": (40, 80),
    }


def test_mamba2_keys():
    expected = {
        "dt_bias": (2,),
        "A_log": (2,),
        "D": (2,),
        "in_proj.weight": (514, 64),
        "conv1d.weight": (384, 1, 4),
        "conv1d.bias": (384,),
        "norm.weight": (128,),
        "out_proj.weight": (64, 128),
    }
    assert shapes(Mamba2(64)) == expected
    simple = Mamba2Simple(64, d_state=128, headdim=64, learnable_init_states=True)
    assert shapes(simple) == expected | {"init_states": (2, 64, 128)}


def test_attention_block_keys():
    attention = {"num_heads": 4, "num_heads_kv": 1, "rotary_emb_dim": 8, "qkv_proj_bias": False}
    block = create_block(
        32, 100, attn_layer_idx=[3], attn_cfg=attention, rms_norm=True, layer_idx=3
    )
    assert shapes(block) == {
        "norm.weight": (32,),
        "mixer.in_proj.weight": (48, 32),
        "mixer.out_proj.weight": (32, 32),
        "mixer.out_proj.bias": (32,),
        "norm2.weight": (32,),
        "mlp.fc1.weight": (256, 32),
        "mlp.fc2.weight": (32, 128),
    }


def test_initial_values():
    model = MambaLMHeadModel(MambaConfig(64, 0, 4, 500, {"bias": True}), dtype=torch.bfloat16)
    mixer = model.backbone.layers[0].mixer
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert model.lm_head.weight.float().std().item() == pytest.approx(0.02, rel=0.05)
    assert mixer.out_proj.weight.max().item() == pytest.approx((128 * 4) ** -0.5, rel=0.02)
    assert not mixer.in_proj.bias.any()
    dt = F.softplus(mixer.dt_proj.bias.float())
    assert 0.0009 < dt.min() < 0.002 and 0.05 < dt.max() < 0.11
    assert mixer.A_log.dtype == mixer.D.dtype == torch.float32
    assert mixer.A_log._no_weight_decay and mixer.D._no_weight_decay


def test_round_trip(model, saved):
    assert sorted(file.name for file in saved.iterdir()) == ["config.json", "pytorch_model.bin"]
    loaded = MambaLMHeadModel.from_pretrained(str(saved))
    assert loaded.config == model.config
    assert loaded.lm_head.weight is loaded.backbone.embedding.weight
    assert_same(loaded, model)
    assert_same(MambaLMHeadModel.from_pretrained(saved, dtype=torch.float16).half(), model.half())


def test_one_layer_round_trip(tmp_path):
    layer = Mamba2(16, headdim=8, ngroups=2, dt_limit=(0.01, math.inf))
    layer.save_pretrained(tmp_path)
    loaded = Mamba2.from_pretrained(tmp_path)
    assert loaded.dt_limit == layer.dt_limit
    assert_same(loaded, layer)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "backbone.embedding.weight"])
@pytest.mark.parametrize("sharded", [False, True])
def test_safetensors(model, saved, dropped, sharded):
    (saved / "pytorch_model.bin").unlink()
    weights = {name: value for name, value in model.state_dict().items() if name != dropped}
    files = {name: f"part{len(name) % 2 if sharded else ''}.safetensors" for name in weights}
    for file in set(files.values()):
        part = {name: value for name, value in weights.items() if files[name] == file}
        safetensors.torch.save_file(part, saved / (file if sharded else "model.safetensors"))
    if sharded:
        (saved / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(MambaLMHeadModel.from_pretrained(saved), model)


def test_hub_id(model, saved, monkeypatch):
    def download(repository, name):
        assert repository == "someone/model"
        if not (saved / name).exists():
            raise EntryNotFoundError(name)
        return str(saved / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same(MambaLMHeadModel.from_pretrained("someone/model"), model)
    (saved / "config.json").unlink()
    with pytest.raises(OSError, match="no folder someone/model, and the Hugging Face Hub gave no"):
        MambaLMHeadModel.from_pretrained("someone/model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(model, saved, encoding):
    path = saved / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert MambaLMHeadModel.from_pretrained(saved).config == model.config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"d_model": 16,}', "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"model_type": "mamba"}', "a transformers checkpoint"),
        ('{"rms_norm": "false"}', "rms_norm must be of type bool"),
        ('{"n_layer": -1}', "n_layer must be at least 1"),
        ('{"attn_layer_idx": ["1"]}', "attn_layer_idx must list whole numbers"),
    ],
)
def test_a_bad_config_is_named(saved, text, message):
    (saved / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        MambaLMHeadModel.from_pretrained(saved)


def test_bad_weights_are_refused(model, saved):
    path = saved / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="damaged, incomplete"):
        MambaLMHeadModel.from_pretrained(saved)
    torch.save({"not a tensor": Path("x")}, path)
    with pytest.raises(ValueError, match="more than tensors"):
        MambaLMHeadModel.from_pretrained(saved)
    torch.save(model.state_dict() | {"lm_head.weight": torch.ones(32, 16)}, path)
    with pytest.raises(ValueError, match="tie_embeddings"):
        MambaLMHeadModel.from_pretrained(saved)
    torch.save(model.backbone.state_dict(), path)
    with pytest.raises(RuntimeError, match="Missing key"):
        MambaLMHeadModel.from_pretrained(saved)


def test_a_failed_save_leaves_the_old_checkpoint(model, saved, monkeypatch):
    def fail(weights, path):
        path.write_bytes(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        MambaLMHeadModel(MambaConfig(8, 0, 1, 8)).save_pretrained(saved)
    assert len(list(saved.iterdir())) == 2
    assert_same(MambaLMHeadModel.from_pretrained(saved), model)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Mamba2(16, process_group=object()), NotImplementedError, "process_group"),
        (lambda: create_block(16, 0, {"layer": "Mamba3"}), NotImplementedError, "Mamba-3"),
        (lambda: create_block(16, 0, {"layer": "S4"}), ValueError, "'Mamba1' or 'Mamba2'"),
        (lambda: Mamba2(16), ValueError, "headdim must divide"),
        (lambda: Mamba2(64, ngroups=3), ValueError, "ngroups must divide"),
        (lambda: MHA(16, 4, 3), ValueError, "num_heads_kv must divide"),
        (lambda: MHA(16, 4, rotary_emb_dim=6), ValueError, "rotary_emb_dim must be even and at"),
    ],
)
def test_unbuildable_layers_say_why(build, error, message):
    with pytest.raises(error, match=message):
        build()
