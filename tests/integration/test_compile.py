"""Every operator and layer under torch's compiler, exporter and transforms, against eager calls."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as symbolic_config

from anymamba import _core
from anymamba._ops.skinny_linear import skinny_linear
from anymamba.models import InferenceParams, MambaConfig, MambaLMHeadModel
from anymamba.modules import GatedLayerNorm, GatedMLP, GatedRMSNorm, RMSNorm
from tests.models.layers import CACHED, DIM, build
from tests.support.accuracy import assert_near
from tests.support.calls import CALLS, TRAINING, Recorder, assert_same_outcome, tensors_of
from tests.support.layers import feed_in_pieces
from tests.support.tensors import poison_new_tensors, with_gradients

pytestmark = pytest.mark.large
SLOW_TO_TRACE = ("mamba-inner", "split-conv-scan", "scan-packed", "ssd-packed")
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    # Otherwise sizes that happen to be equal become one symbol.
    settings = {"use_duck_shape": False} if hasattr(symbolic_config, "use_duck_shape") else {}
    torch.compiler.reset()
    with poison_new_tensors(False), symbolic_config.patch(settings):
        yield


@pytest.fixture
def inductor(request):
    """Inductor takes seconds a graph, so it is the back end only on request."""
    return "inductor" if request.config.getoption("thorough") else "aot_eager"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW_TO_TRACE)) for name in CALLS],
)
def test_one_graph_serves_every_size(device, name, inductor):
    call = CALLS[name]
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend=inductor)
    for number, sizes in enumerate([(7, 75), (6, 107)]):
        arguments = call.arguments(device, *sizes)
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            assert_same_outcome(call.outcome(arguments, compiled), call.outcome(arguments))


def hybrid(device, layer):
    ssm = {"layer": layer} | ({"headdim": 8, "d_state": 8} if layer == "Mamba2" else {})
    attention = {"num_heads": 2, "causal": True, "rotary_emb_dim": 4}
    return MambaLMHeadModel(MambaConfig(DIM, 8, 2, 29, ssm, [1], attention)).to(device)


def assert_same_training(module, compiled, *inputs):
    def outcome(function):
        out = tensors_of(function(*inputs))[0]
        return out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))

    for ours, wanted in zip(outcome(compiled), outcome(module), strict=True):
        assert_near(ours, wanted, limit=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
def test_a_language_model_trains_in_one_graph(device, layer, inductor):
    model = hybrid(device, layer)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=inductor)
    for shape in [(3, 41), (5, 70)]:
        assert_same_training(model, compiled, torch.randint(29, shape, device=device))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "make",
    [
        *(
            lambda kind=kind: kind(DIM)
            for kind in (RMSNorm, GatedRMSNorm, GatedLayerNorm, GatedMLP)
        ),
        lambda: build("simple", "cpu"),
        lambda: build("mamba", "cpu", use_fast_path=False),
        lambda: build("mamba2-limited", "cpu", use_mem_eff_path=False),
        lambda: build("attention-options", "cpu"),
    ],
)
def test_the_other_layers_train_in_one_graph(device, make, inductor):
    layer = make().to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=inductor)
    assert_same_training(layer, compiled, torch.randn(3, 41, DIM, device=device))


@pytest.mark.parametrize(("name", "compiler"), [("mamba", "aot_eager"), ("mamba2", "inductor")])
def test_a_mixer_trains_in_one_graph(device, name, compiler):
    if compiler == "inductor" and torch.__version__ < "2.5":
        pytest.skip("this Inductor gives two gradients one buffer, which we refuse")
    layer = build(name, device)
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    assert_same_training(layer, compiled, torch.randn(3, 41, DIM, device=device))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mamba", "mamba2", "attention-options"])
def test_prefill_and_decoding_in_one_graph_each(device, name, inductor):
    layer, x = build(name, device), torch.randn(3, 9, DIM, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend=inductor)
    params = InferenceParams(9, 3, key_value_memory_dict={0: layer.allocate_inference_cache(3, 9)})
    assert_near(feed_in_pieces(compiled, x, [5, 3, 1], params), layer(x))


class Wrapped(torch.nn.Module):
    """A call as a module of its tensors."""

    def __init__(self, function, arguments):
        super().__init__()
        self.function = function
        self.options = {n: v for n, v in arguments.items() if not torch.is_tensor(v)}

    def forward(self, tensors):
        return tensors_of(self.function(**tensors, **self.options))


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


@every_call
def test_export(device, call):
    example, arguments = (with_gradients(call.arguments(device), False) for _ in range(2))
    program = torch.export.export(Wrapped(call.function, example), (tensors_in(example),))
    exported = program.run_decompositions().module()
    outcome = call.outcome(arguments, lambda **named: exported(tensors_in(named)))
    assert_same_outcome(outcome, call.outcome(arguments))


def test_backward_through_an_exported_program_raises(device):
    layer, x = build("mamba2", device), torch.randn(2, 9, DIM, device=device)
    out = x.requires_grad_() + torch.export.export(layer, (x,)).module()(x)
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["mamba", "mamba2", "attention"])
def test_layers_export_with_any_batch_and_length(device, name):
    if name == "mamba" and not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("with this torch, the scan cannot tell an export from training")
    layer, x = build(name, device), torch.randn(5, 70, DIM, device=device)
    sizes = {0: torch.export.Dim("batch", max=999), 1: torch.export.Dim("seqlen", max=999)}
    program = torch.export.export(layer, (x[:2, :9].clone(),), dynamic_shapes=(sizes,))
    assert_near(program.module()(x), layer(x))


def test_opcheck_of_every_registered_operator(device):
    with Recorder() as recorder:
        for call in CALLS.values():
            call.outcome(call.arguments(device))
        x = torch.randn(2, 3, DIM, device=device)
        feed_in_pieces(build("attention", device), x, [2, 1], InferenceParams(3, 2))
        skinny_linear(x[0].bfloat16(), x[1].bfloat16(), None)
    assert {op.name() for op in recorder.calls} == {f"anymamba::{n}" for n, _ in _core.operators()}
    for operator, arguments in recorder.calls.items():
        copies = [a.detach().nan_to_num() if torch.is_tensor(a) else a for a in arguments]
        torch.library.opcheck(operator, copies)


def layouts(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


@every_call
def test_meta_and_fake_tensors(device, call):
    arguments = call.arguments(device)
    wanted = layouts(call.outcome(arguments))
    meta = {name: tensor.to("meta") for name, tensor in tensors_in(arguments).items()}
    assert layouts(call.outcome(arguments | meta)) == wanted
    with FakeTensorMode() as mode:
        fake = {name: mode.from_tensor(tensor) for name, tensor in tensors_in(arguments).items()}
        assert layouts(call.outcome(arguments | fake)) == wanted


@pytest.mark.parametrize("name", CACHED)
def test_layers_on_the_meta_device(name):
    layer, x = build(name, "meta"), torch.empty(2, 9, DIM, device="meta")
    layer(x).sum().backward()
    assert feed_in_pieces(layer, x, [5, 3, 1], InferenceParams(9, 2)).shape == x.shape


@every_call
@pytest.mark.parametrize("mapped", ["all", "first"])
def test_vmap(device, call, mapped):
    """Either every tensor differs between the elements, or only the input and those written."""
    first, second = (with_gradients(call.arguments(device), False) for _ in range(2))
    names = list(tensors_in(first))
    names = names if mapped == "all" else list({"x" if "x" in names else names[0], *call.updated})
    elements = [first, first | {name: second[name] for name in names}]
    stacked = {name: torch.stack([each[name] for each in elements]) for name in names}

    def function(varying):
        results = tensors_of(call.function(**first | varying))
        return [*results, *(varying[name] for name in call.updated)]

    wanted = zip(*map(call.outcome, elements), strict=True)
    assert_same_outcome(torch.vmap(function)(stacked), list(map(torch.stack, wanted)))


def test_vmap_refuses_to_write_one_state_for_every_element(device):
    call = CALLS["conv-update"]
    arguments = call.arguments(device)
    with pytest.raises(ValueError, match="must be mapped, got an unmapped conv_state"):
        torch.vmap(lambda x: call.function(**arguments | {"x": x}))(arguments["x"].expand(3, 2, -1))


@pytest.mark.parametrize("call", TRAINING.values(), ids=TRAINING)
def test_a_second_derivative_raises(device, call):
    arguments = call.arguments(device)
    x = next(iter(arguments.values()))
    out = tensors_of(call.function(**arguments))[0]
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("call", TRAINING.values(), ids=TRAINING)
def test_forward_mode_and_functional_gradients_raise(device, call):
    arguments = with_gradients(call.arguments(device), False)
    name, x = next(iter(arguments.items()))

    def function(x):
        return tensors_of(call.function(**arguments | {name: x}))[0].sum()

    with pytest.raises(RuntimeError, match="support vmap alone"):
        torch.func.grad(function)(x)
    with pytest.raises(RuntimeError, match="support vmap alone"):
        torch.func.jvp(function, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward mode"):
        function(torch.autograd.forward_ad.make_dual(x, x))
