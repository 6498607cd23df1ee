"""The vLLM plugin, against stand-ins that have each release's signatures."""

import importlib
import importlib.metadata
import sys
from types import SimpleNamespace

import pytest
import torch

from anymamba import _vllm, serving

pytestmark = pytest.mark.large

LAYERS = "vllm.model_executor.layers.mamba"
UPDATE = (
    "state, x, dt, A, B, C, D, dt_bias, z, dt_softplus, state_batch_indices, "
    "dst_state_batch_indices, null_block_id, out, num_accepted_tokens, cu_seqlens, is_blackwell"
)
BLOCKS = "block_idx_last_scheduled_token, initial_state_idx"
MIXER = """
from .ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from .ops.ssd_combined import mamba_chunk_scan_combined_varlen
from .ops.ssu_dispatch import selective_state_update
"""
MAMBA1 = """
import torch
class MambaMixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1d, self.out_proj = torch.nn.Conv1d(2, 2, 4, groups=2), torch.nn.Identity()
    def forward_impl(self, x): return self.conv1d.weight, self.out_proj(x.T)
"""
BACKEND = """
from types import SimpleNamespace
backend = SimpleNamespace(_mamba_config=SimpleNamespace(enable_stochastic_rounding=False))
def get_mamba_ssu_backend(): return backend
"""


def define(name, parameters):
    optional = ", ".join(f"{each}=None" for each in parameters.split(", ") if each)
    return f"def {name}({optional}): return 'theirs'\n"


def ops_of(version):
    old = version.startswith("0.32")
    blocks = f"block_idx_first_scheduled_token, {BLOCKS}, num_computed_tokens, block_size_to_align"
    prefill = define(
        "causal_conv1d_fn",
        "x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, "
        f"activation, pad_slot_id, null_block_id, {blocks * old}, metadata, validate_data",
    )
    decode = define(
        "causal_conv1d_update",
        "x, conv_state, weight, bias, activation, conv_state_indices, num_accepted_tokens, "
        f"query_start_loc, max_query_len, null_block_id, {BLOCKS * old}, validate_data, out",
    )
    scan = define(
        "selective_scan_fn",
        "u, ssm_states, delta, A, B, C, D, z, delta_bias, delta_softplus, query_start_loc, "
        "cache_indices, has_initial_state, null_block_id, block_size, "
        f"block_idx_first_scheduled_token, {BLOCKS}, cu_chunk_seqlen, last_chunk_indices",
    )
    rounding = "enable_stochastic_rounding, cache_philox_rounds"
    chunks = define(
        "mamba_chunk_scan_combined_varlen",
        "x, dt, A, B, C, chunk_size, cu_seqlens, cu_chunk_seqlens, last_chunk_indices, seq_idx, "
        "out, D, z, dt_bias, initial_states, dt_softplus, dt_limit, return_intermediate_states, "
        f"state_dtype, {'' if old else 'final_states_out, final_state_indices'}",
    )
    return {
        "causal_conv1d": "NULL_BLOCK_ID = 0\n" + prefill + decode,
        "mamba_ssm": define("selective_state_update", f"{UPDATE}, {rounding}")
        + ("" if version.startswith("0.35") else scan),
        "ssu_dispatch": define("selective_state_update", UPDATE) + BACKEND,
        "ssd_combined": chunks,
    }


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a stand-in importable, with ``edit`` applied to its text, and returns its mixer."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]

    def install(version, edit=("", "")):
        layers = tmp_path / LAYERS.replace(".", "/")
        (layers / "ops").mkdir(parents=True)
        (tmp_path / "vllm/__init__.py").write_text(f"__version__ = {version!r}")
        (layers / "mixer.py").write_text(MIXER)
        (layers / "mamba_mixer.py").write_text(MAMBA1)
        (layers / "later_mixer.py").write_text(MIXER)
        for name, text in ops_of(version).items():
            (layers / f"ops/{name}.py").write_text(text.replace(*edit))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(f"{LAYERS}.mixer")

    monkeypatch.setenv("ANYMAMBA_VLLM", "1")
    forget()
    yield install
    forget()


def test_the_installed_package_has_the_entry_point():
    try:
        entry_points = importlib.metadata.distribution("anymamba").entry_points
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("runs from the source tree")
    (plugin,) = entry_points.select(group="vllm.general_plugins")
    assert plugin.load() is _vllm.register


@pytest.mark.parametrize("value", [None, "", "0"])
def test_nothing_happens_unless_asked(install, monkeypatch, value):
    mixer = install("9.9.9")
    monkeypatch.delenv("ANYMAMBA_VLLM") if value is None else monkeypatch.setenv(
        "ANYMAMBA_VLLM", value
    )
    _vllm.register()
    assert mixer.causal_conv1d_fn() == "theirs"


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.33.0", "0.34.1rc1", "0.35.0"])
def test_layers_get_our_functions_whenever_they_are_imported(install, caplog, version):
    mixer = install(version)
    _vllm.register()
    _vllm.register()
    (line,) = caplog.messages
    assert "anymamba" in line and version in line

    for module in (mixer, importlib.import_module(f"{LAYERS}.later_mixer")):
        assert module.mamba_chunk_scan_combined_varlen is serving.mamba_chunk_scan_combined_varlen
        x, pool, weight = torch.ones(2, 1), torch.zeros(2, 2, 1), torch.tensor([[2.0, 3.0]] * 2)
        slots = torch.tensor([1])
        out = module.causal_conv1d_fn(
            x, weight, None, pool, torch.tensor([0, 1]), slots, None, None
        )
        assert out.tolist() == [[3], [3]]
        out = module.causal_conv1d_update(x.T, pool, weight, conv_state_indices=slots)
        assert out.tolist() == [[5, 5]]
    scan = getattr(sys.modules[f"{LAYERS}.ops.mamba_ssm"], "selective_scan_fn", None)
    assert scan is (None if version == "0.35.0" else serving.selective_scan_fn)


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_engines_choice_of_rounding_is_kept(install, stochastic):
    mixer = install("0.34.0")
    _vllm.register()
    backend = sys.modules[f"{LAYERS}.ops.ssu_dispatch"].backend
    backend._mamba_config.enable_stochastic_rounding = stochastic
    state, ones, B = torch.zeros(1, 256, 4).half(), torch.ones(1, 256), torch.ones(1, 4)
    x, A = ones + 2**-12, torch.zeros(256, 4)  # a quarter of the way to the next float16
    mixer.selective_state_update(state, x, ones, A, B, B, None, None, out=torch.empty_like(x))
    assert state.unique().tolist() == ([1, 1 + 2**-10] if stochastic else [1])


@pytest.mark.parametrize("is_cpu", [False, True])
def test_mamba1_on_a_cpu_gets_its_taps_in_order_and_dense_rows(install, is_cpu):
    install("0.32.0")
    platform = SimpleNamespace(is_cpu=lambda: is_cpu)
    sys.modules["vllm.platforms"] = SimpleNamespace(current_platform=platform)
    _vllm.register()
    layer = importlib.import_module(f"{LAYERS}.mamba_mixer").MambaMixer()
    x = torch.randn(3, 5)
    for _ in range(2):  # weights may be loaded again
        taps = layer.conv1d._cpu_unpacked_conv_weight = torch.randn(2, 4)
        weight, rows = layer.forward_impl(x)
        assert weight.equal(taps[:, None]) == rows.is_contiguous() == is_cpu
        assert rows.equal(x.T)


def test_the_block_cache_of_release_32_keeps_vllms_convolution(install):
    mixer = install("0.32.0")
    _vllm.register()
    for function in (mixer.causal_conv1d_fn, mixer.causal_conv1d_update):
        with pytest.warns(UserWarning, match="mamba-cache-mode all"):
            assert function(block_idx_last_scheduled_token=torch.tensor([1])) == "theirs"


@pytest.mark.parametrize(
    ("version", "edit", "reason"),
    [
        ("0.31.0", ("", ""), "have not been checked"),
        ("0.36.0.dev5", ("", ""), "have not been checked"),
        ("dev", ("", ""), "have not been checked"),
        (
            "0.34.0",
            ("dt_bias=None, z=None", "z=None, dt_bias=None"),
            "selective_state_update takes",
        ),
        ("0.34.0", ("dt_limit=None", "dt_limit=None, new=None"), "combined_varlen takes"),
        ("0.34.0", ("def selective_scan_fn", "def gone"), "selective_scan_fn takes None"),
        ("0.35.0", ("NULL_BLOCK_ID = 0", "NULL_BLOCK_ID = -1"), "null block"),
    ],
)
def test_an_unknown_release_is_refused_and_left_alone(install, version, edit, reason):
    mixer = install(version, edit)
    with pytest.raises(RuntimeError, match=rf"vLLM {version}: .*{reason}"):
        _vllm.register()
    assert mixer.causal_conv1d_fn() == "theirs"
