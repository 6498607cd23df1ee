import pytest
import torch

from anymamba._ops.decode_attention import decode_attention
from tests.support.accuracy import assert_accurate
from tests.support.attention import turned
from tests.support.tensors import DTYPES, exact, far_apart, laid_out


def inputs(device, positions, capacity, nheads, kv_heads, headdim, dtype, cache_dtype=None):
    """The cache holds NaN from each row's position on, as an earlier sequence may leave it."""
    qkv = torch.randn(len(positions), nheads + 2 * kv_heads, headdim)
    cache = torch.randn(len(positions), capacity, 2, kv_heads, headdim)
    for row, position in enumerate(positions):
        cache[row, max(position, 0) :] = torch.nan
    return qkv.to(device, dtype), cache.to(device, cache_dtype or dtype)


def check(qkv, cache, positions, rotary_dim, interleaved=False, scale=0.2, lengths=None):
    if lengths is None:
        lengths = torch.tensor(positions, dtype=torch.int32, device=qkv.device)
    before = exact(cache)
    out = decode_attention(qkv, cache, lengths, scale, rotary_dim, 10000.0, interleaved)
    after, kv_heads = exact(cache), cache.shape[3]
    for row, position in enumerate(positions):
        if not 0 <= position < cache.shape[1]:
            assert out[row].isnan().all()
            continue
        q, k, v = exact(qkv[row]).split([out.shape[1], kv_heads, kv_heads])
        q, k = (
            turned(x[None], torch.tensor([position]), rotary_dim, interleaved, qkv.dtype)[0]
            for x in (q, k)
        )
        assert_accurate(cache[row, position], torch.stack([k, v]), "the stored token")
        before[row, position] = after[row, position]
        keys, values = after[row, : position + 1].repeat_interleave(len(q) // len(k), 2).unbind(1)
        weights = (torch.einsum("hp,thp->ht", q, keys) * scale).softmax(-1)
        assert_accurate(out[row], torch.einsum("ht,thp->hp", weights, values), f"row {row}")
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.tiny
@pytest.mark.parametrize("headdim", [24, 128, 136])
@pytest.mark.parametrize("group", [1, 3])
def test_matches_float64(device, headdim, group):
    check(*inputs(device, [37], 40, group, 1, headdim, torch.bfloat16), [37], 16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_dtype", DTYPES)
def test_dtypes_are_independent(device, dtype, cache_dtype):
    check(*inputs(device, [0, 9], 12, 4, 2, 16, dtype, cache_dtype), [0, 9], 16)


@pytest.mark.parametrize(
    ("headdim", "rotary_dim", "interleaved"),
    [(1, 0, False), (7, 6, True), (20, 20, False), (64, 32, True), (256, 256, False)],
)
def test_head_sizes_and_rotary_forms(device, headdim, rotary_dim, interleaved):
    positions = [1, 33]
    qkv, cache = inputs(device, positions, 34, 6, 1, headdim, torch.float16)
    check(qkv, cache, positions, rotary_dim, interleaved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_keys_split_among_blocks(device, dtype):
    positions = [0, 2, 299]
    check(*inputs(device, positions, 300, 2, 1, 128, dtype), positions, 128)


@pytest.mark.parametrize("capacity", [5, 200])
def test_rows_outside_the_cache_give_nan_and_store_nothing(device, capacity):
    positions = [-1, 4, capacity, 2**32 + 1]
    lengths = torch.tensor(positions, device=device).repeat_interleave(2)[::2]
    check(
        *inputs(device, positions, capacity, 2, 1, 8, torch.float16), positions, 8, lengths=lengths
    )


def test_one_position_for_all_rows(device):
    check(*inputs(device, [6, 6], 8, 2, 2, 8, torch.float32), [6, 6], 4, lengths=6)


def test_any_strides(device):
    qkv, cache = inputs(device, [3, 10], 11, 4, 2, 16, torch.bfloat16)
    check(laid_out(qkv, (2, 0, 1), pad=1), laid_out(cache, (2, 0, 4, 3, 1)), [3, 10], 8)
    check(laid_out(qkv, offset=1), laid_out(cache, (0, 3, 2, 1, 4), pad=8), [3, 10], 8)


def test_large_scores_do_not_overflow(device):
    qkv, cache = inputs(device, [150], 151, 2, 1, 16, torch.float32)
    check(qkv, cache, [150], 0, scale=30.0)


def test_empty_batch(device):
    qkv, cache = inputs(device, [], 4, 2, 1, 8, torch.float32)
    assert decode_attention(qkv, cache, 1, 1.0, 0, 1.0, False).shape == (0, 2, 8)


@pytest.mark.large
@pytest.mark.parametrize(
    ("positions", "shape", "dtype"),
    [
        ([1000, 2591], (2592, 16, 4, 128), torch.bfloat16),
        ([70_000], (70_001, 1, 1, 16), torch.float32),
        (list(range(0, 300, 2)), (300, 4, 2, 32), torch.float16),
    ],
)
def test_long_caches_and_large_batches(device, positions, shape, dtype):
    check(*inputs(device, positions, *shape, dtype), positions, shape[-1])


@pytest.mark.large
def test_offsets_beyond_32_bits(device):
    qkv, cache = inputs(device, [8], 9, 2, 1, 16, torch.bfloat16)
    check(qkv, far_apart(cache, 1), [8], 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position": torch.zeros(3, dtype=torch.int32)}, "lengths_per_sample must have shape"),
        ({"position": torch.zeros(2)}, "lengths_per_sample must be int32 or int64"),
        ({"kv_cache": torch.zeros(2, 4, 2, 1, 4)}, "kv_cache must have shape"),
        ({"rotary_dim": 10}, "rotary_emb_dim must be even and at most 8"),
        ({"rotary_base": 0.0}, "rotary_emb_base must be at least 1"),
    ],
)
def test_bad_input_is_named(change, message):
    qkv, cache = inputs("cpu", [1, 1], 4, 2, 1, 8, torch.float32)
    arguments = {"qkv": qkv, "kv_cache": cache, "position": 1, "scale": 1.0}
    arguments |= {"rotary_dim": 8, "rotary_base": 100.0, "interleaved": False}
    with pytest.raises((TypeError, ValueError), match=f"MHA: {message}"):
        decode_attention(**arguments | change)
