"""The layers with an inference cache."""

import pytest
import torch

from anymamba.models import InferenceParams
from tests.models.layers import CACHED, DIM, build
from tests.support.accuracy import assert_near
from tests.support.layers import exact_copy, feed_in_pieces, reference

large = pytest.mark.large
KINDS = ["mamba", "mamba2", "attention-options"]


def expected(layer, x):
    return reference(exact_copy(layer), x.cpu().double())


@pytest.mark.parametrize("name", KINDS)
def test_prefill_then_decode(device, name):
    layer, x = build(name, device), torch.randn(2, 9, DIM).to(device)
    out = feed_in_pieces(layer, x, [2, 1, 5, 1], InferenceParams(9, 2))
    assert_near(out, expected(layer, x))


@large
@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("pieces", [[1] * 8, [70, 1, 2, 0, 1, 66], [0, 2, 1, 3]])
@pytest.mark.parametrize("on_device", [False, True])
def test_pieces_of_any_length_equal_one_pass(device, name, pieces, on_device):
    layer, x = build(name, device), torch.randn(2, sum(pieces), DIM).to(device)
    params = InferenceParams(sum(pieces) + 3, 2)
    if on_device:
        params.lengths_per_sample = torch.zeros(2, dtype=torch.int32, device=device)
    # A prefill must not depend on what an earlier sequence left behind.
    cache = params.key_value_memory_dict[0] = layer.allocate_inference_cache(2, params.max_seqlen)
    for state in cache:
        if state is not None:
            state.fill_(torch.nan)
    assert_near(feed_in_pieces(layer, x, pieces, params), expected(layer, x))


@large
@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@pytest.mark.parametrize("prompt", [2, 7])
def test_the_cache_holds_raw_inputs_and_step_continues(device, name, prompt):
    layer, x = build(name, device), torch.randn(2, prompt + 1, DIM).to(device)
    params = InferenceParams(8, 2)
    layer(x[:, :-1], inference_params=params)
    conv_state, ssm_state = params.key_value_memory_dict[0]
    assert not (conv_state.requires_grad or ssm_state.requires_grad)
    first = 0 if name == "mamba" else layer.d_inner
    inputs = layer.in_proj(x[:, :-1]).narrow(-1, first, conv_state.shape[1]).mT
    assert_near(conv_state, torch.nn.functional.pad(inputs, (4, 0))[..., -4:])
    out, *states = layer.step(x[:, -1:], conv_state, ssm_state)
    assert states[0] is conv_state and states[1] is ssm_state
    assert_near(out, expected(layer, x)[:, -1:])


@large
@pytest.mark.parametrize("name", KINDS)
def test_each_call_owns_the_rows_from_batch_size_offset(device, name):
    layer, x = build(name, device), torch.randn(3, 6, DIM).to(device)
    caches = {0: layer.allocate_inference_cache(3, 6)}
    for start, end in [(1, 3), (0, 1)]:
        feed_in_pieces(layer, x[start:end, :5], [4, 1], InferenceParams(6, 3, 0, start, caches))
    out = feed_in_pieces(layer, x[:, 5:], [1], InferenceParams(6, 3, 5, 0, caches))
    assert_near(out, expected(layer, x)[:, 5:])


@large
@pytest.mark.parametrize("tokens", [1, 3])
def test_attention_takes_each_rows_position_from_the_device(device, tokens):
    layer, x = build("attention", device), torch.randn(3, 12, DIM).to(device)
    params = InferenceParams(10, 3)
    feed_in_pieces(layer, x[:, :7], [7], params)
    params.seqlen_offset = 1
    params.lengths_per_sample = torch.tensor([7, 2, 11 - tokens], dtype=torch.int32, device=device)
    before = params.key_value_memory_dict[0][0].clone()
    new = torch.stack([x[0, 7 : 7 + tokens], x[1, 2 : 2 + tokens], x[2, :tokens]])
    out, whole = feed_in_pieces(layer, new, [tokens], params), expected(layer, x)
    assert_near(out[:2], torch.stack([whole[0, 7 : 7 + tokens], whole[1, 2 : 2 + tokens]]))
    assert out[2].isnan().all()
    assert torch.equal(params.key_value_memory_dict[0][0][2], before[2])


@large
@pytest.mark.parametrize("name", ["mamba2", "mamba2-limited"])
@pytest.mark.parametrize("pieces", [None, [11], [3, 4, 4]])
def test_left_padding_equals_the_unpadded_run(device, name, pieces):
    layer, x = build(name, device), torch.randn(3, 12, DIM).to(device)
    padding = [0, 5, 10]
    ids = torch.tensor([[-1] * count + [row] * (12 - count) for row, count in enumerate(padding)])
    ids = ids.to(device, torch.int32)
    with torch.no_grad():
        if pieces is None:
            out = layer(x, seq_idx=ids)
        else:
            params, outputs = InferenceParams(12, 3), []
            for part, part_ids in zip(
                x[:, :11].split(pieces, 1), ids[:, :11].split(pieces, 1), strict=True
            ):
                outputs.append(layer(part, seq_idx=part_ids, inference_params=params))
                params.seqlen_offset += part.shape[1]
            out = torch.cat([*outputs, layer(x[:, 11:], inference_params=params)], 1)
    for row, count in enumerate(padding):
        assert_near(out[row : row + 1, count:], expected(layer, x[row : row + 1, count:]))


@large
def test_packed_prefill_fills_a_cache_row_for_each_sequence(device):
    layer, params = build("mamba2-grouped", device), InferenceParams(80, 3)
    rounds = [(2, 70, 0), (5, 0, 3)]
    sequences = [torch.randn(1, a + b + 1, DIM).to(device) for a, b in zip(*rounds, strict=True)]
    parts = [x.split([a, b, 1], 1) for x, a, b in zip(sequences, *rounds, strict=True)]
    outputs = []
    with torch.no_grad():
        for turn, lengths in enumerate(rounds):
            padding = torch.randn(1, 2, DIM).to(device)
            packed = torch.cat([*(part[turn] for part in parts), padding], 1)
            offsets = torch.tensor([0, *lengths], device=device).cumsum(0)
            out = layer(packed, cu_seqlens=offsets, inference_params=params)
            outputs.append(out[:, :-2].split(lengths, 1))
            params.seqlen_offset += max(lengths)
        outputs.append(
            layer(torch.cat([part[2] for part in parts]), inference_params=params).split(1)
        )
    for x, *pieces in zip(sequences, *outputs, strict=True):
        assert_near(torch.cat(pieces, 1), expected(layer, x))


@large
@pytest.mark.parametrize("name", KINDS)
def test_a_float32_layer_decodes_under_autocast(device, name):
    layer, x = build(name, device), torch.randn(2, 9, DIM).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = feed_in_pieces(layer, x, [4, 1, 3, 1], InferenceParams(9, 2))
    assert_near(out, expected(layer, x), limit=2e-2)


@large
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("tokens", [1, 2])
def test_backward_through_decoding_raises(device, name, tokens):
    layer, params = build(name, device), InferenceParams(8, 1)
    feed_in_pieces(layer, torch.randn(1, 3, DIM).to(device), [3], params)
    out = layer(torch.randn(1, tokens, DIM).to(device), inference_params=params)
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


@large
def test_misuse_is_named(device):
    x = torch.randn(2, 5, DIM).to(device)
    with pytest.raises(ValueError, match="built with a layer_idx"):
        build("mamba", device, layer_idx=None)(x, InferenceParams(8, 2))
    with pytest.raises(ValueError, match="needs 5 positions, but the cache holds 4"):
        build("attention", device)(x, InferenceParams(4, 2))
    layer = build("mamba2", device)
    params = InferenceParams(8, 2, key_value_memory_dict={0: layer.allocate_inference_cache(1, 8)})
    with pytest.raises(ValueError, match="needs rows 0 to 1 of layer 0's cache, which has 1"):
        layer(x, inference_params=params)
    with pytest.raises(ValueError, match=r"shape \(batch, 1, 16\), got \(2, 5, 16\)"):
        layer.step(x, *layer.allocate_inference_cache(2, 8))
