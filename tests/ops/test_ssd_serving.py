"""The chunk scan with vLLM's signature: each request must equal its own float64 run."""

import itertools
import random

import pytest
import torch

from anymamba.serving import mamba_chunk_scan_combined_varlen
from tests.support.accuracy import assert_accurate
from tests.support.ssd import ssd_inputs, ssd_recurrence
from tests.support.tensors import DTYPES, exact, far_apart, laid_out

TOKEN_TENSORS = ("x", "dt", "B", "C", "z")


def requests(
    device,
    lengths,
    dtype=torch.float32,
    chunk_size=16,
    padding=0,
    optional=("D", "z", "dt_bias"),
    **sizes,
):
    """The arguments for these requests, each resumed from a state and cut from its own start."""
    offsets = [0, *itertools.accumulate(lengths)]
    arguments = ssd_inputs(device, dtype, seqlen=offsets[-1] + padding, optional=optional, **sizes)
    arguments = {n: v[0] if n in TOKEN_TENSORS else v for n, v in arguments.items()}
    chunks = [range(a, b, chunk_size) for a, b in itertools.pairwise(offsets)]
    indices = {
        "cu_seqlens": offsets,
        "cu_chunk_seqlens": [*itertools.chain(*chunks), offsets[-1]],
        "last_chunk_indices": [end - 1 for end in itertools.accumulate(map(len, chunks))],
        "seq_idx": [index for index, starts in enumerate(chunks) for _ in starts],
    }
    arguments |= {n: torch.tensor(v, dtype=torch.int32, device=device) for n, v in indices.items()}
    state = (*arguments["x"].shape[1:], arguments["B"].shape[2])
    starts = torch.randn(len(lengths), *state, device=device)
    out = torch.empty_like(arguments["x"])
    return arguments | {"chunk_size": chunk_size, "initial_states": starts, "out": out}


def run_alone(arguments, index, end=None):
    """One request's tokens up to ``end``, its output, and its state there."""
    offsets = arguments["cu_seqlens"].tolist()
    tokens = slice(offsets[index], offsets[index + 1] if end is None else end)
    alone = {n: exact(arguments[n][None, tokens]) for n in TOKEN_TENSORS if n in arguments}
    alone |= {name: exact(arguments.get(name)) for name in ("A", "D", "dt_bias", "dt_softplus")}
    if arguments["initial_states"] is not None:
        alone["initial_states"] = exact(arguments["initial_states"][index, None])
    out, state = ssd_recurrence(**alone, return_final_states=True)
    return tokens, out[0], state[0]


def assert_requests_are_right(arguments, states):
    """``states`` has each request's end state, or None where it was not stored."""
    for index, state in enumerate(states):
        tokens, out, wanted = run_alone(arguments, index)
        assert_accurate(arguments["out"][tokens], out, f"output {index}")
        if state is not None:
            assert_accurate(state, wanted, f"state {index}", precision=arguments["x"].dtype)
    assert not arguments["out"][int(arguments["cu_seqlens"][-1]) :].any()


@pytest.mark.parametrize("seed", range(8))
def test_mixed_batches_write_their_own_slots_and_no_other(device, seed):
    draw = random.Random(seed)
    lengths = draw.choices([0, 1, 2, 7, 31, 64, 70], k=draw.randint(2, 5))
    sizes = {
        "headdim": draw.choice([8, 16, 20]),
        "dstate": draw.choice([5, 16]),
        "ngroups": draw.choice([1, 2]),
    }
    optional = draw.sample(["D", "z", "dt_bias"], draw.randint(0, 3))
    arguments = requests(
        device, lengths, draw.choice(DTYPES), 16, draw.choice([0, 9]), optional, **sizes
    )
    for start in arguments["initial_states"]:
        start *= draw.random() < 0.6
    slots = draw.sample([*range(7), -1, 7, 10**6], len(lengths))
    pool = torch.randn(7, *arguments["initial_states"].shape[1:], dtype=draw.choice(DTYPES))
    pool = laid_out(pool.to(device), pad=draw.choice([0, 3]))
    before = pool.clone()
    indices = torch.tensor([[slot, 0] for slot in slots], dtype=torch.int32, device=device)[:, 0]

    stored = {"final_states_out": pool, "final_state_indices": indices}
    assert mamba_chunk_scan_combined_varlen(**arguments, **stored) is None
    assert_requests_are_right(arguments, [pool[s] if 0 <= s < 7 else None for s in slots])
    others = [slot for slot in range(7) if slot not in slots]
    assert torch.equal(pool[others], before[others])


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("state_dtype", [None, torch.float32], ids=str)
def test_end_states_are_returned_in_state_dtype(device, state_dtype, resume):
    arguments = requests(device, [20, 0, 70], torch.bfloat16)
    if not resume:
        arguments["initial_states"] = None
    states = mamba_chunk_scan_combined_varlen(**arguments, state_dtype=state_dtype)
    assert states.dtype == (state_dtype or torch.bfloat16)
    assert_requests_are_right(arguments, states)


@pytest.mark.parametrize(
    ("lengths", "chunk_size"),
    [([25, 0, 45, 8], 20), pytest.param([500, 700, 900], 128, marks=pytest.mark.large)],
    ids=str,
)
def test_intermediate_states_lie_at_each_requests_own_positions(device, lengths, chunk_size):
    arguments = requests(device, lengths, chunk_size=chunk_size)
    states = mamba_chunk_scan_combined_varlen(**arguments, return_intermediate_states=True)
    owners, ends = arguments["seq_idx"].tolist(), arguments["cu_chunk_seqlens"][1:].tolist()
    for state, index, end in zip(states, owners, ends, strict=True):
        assert_accurate(state, run_alone(arguments, index, end)[2], f"state at {end}")
    assert_requests_are_right(arguments, [None] * len(lengths))


@pytest.mark.parametrize(("lengths", "padding"), [([], 0), ([], 5), ([0, 0], 0), ([0], 5)], ids=str)
def test_batches_without_tokens(device, lengths, padding):
    arguments = requests(device, lengths, padding=padding)
    assert torch.equal(mamba_chunk_scan_combined_varlen(**arguments), arguments["initial_states"])
    assert not arguments["out"].any()


def test_the_output_may_be_a_slice_and_the_operands_of_mixed_dtypes(device):
    arguments = requests(device, [20, 9], torch.bfloat16)
    arguments["out"] = laid_out(arguments["out"], pad=3, offset=1)
    for dtype in (torch.bfloat16, torch.float32):
        arguments["B"] = arguments["B"].to(dtype)
        arguments["out"].fill_(torch.nan)
        assert_requests_are_right(arguments, mamba_chunk_scan_combined_varlen(**arguments))


@pytest.mark.large
def test_a_slot_past_32_bits(device):
    arguments = requests(device, [20, 9], torch.bfloat16)
    pool = far_apart(torch.zeros(3, 2, 16, 16, dtype=torch.bfloat16, device=device), 0)
    slots = torch.tensor([2, 0], dtype=torch.int32, device=device)
    mamba_chunk_scan_combined_varlen(**arguments, final_states_out=pool, final_state_indices=slots)
    assert_requests_are_right(arguments, [pool[2], pool[0]])


@pytest.mark.gpu
def test_a_captured_call_follows_its_index_tensors(device):
    arguments = requests(device, [70, 30], torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        states = mamba_chunk_scan_combined_varlen(**arguments)
    arguments["cu_seqlens"][1] = 15
    graph.replay()
    assert_requests_are_right(arguments, states)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("x", lambda x: x[None], ValueError),
        ("dt", lambda dt: dt[1:], ValueError),
        ("out", lambda out: out[1:], ValueError),
        ("out", lambda out: out[:1].expand_as(out), ValueError),
        ("cu_seqlens", lambda offsets: offsets.float(), TypeError),
        ("initial_states", lambda states: states[1:], ValueError),
        ("final_states_out", lambda pool: pool[..., 1:], ValueError),
        ("final_states_out", lambda pool: None, ValueError),
        ("final_state_indices", lambda slots: slots[1:], ValueError),
    ],
)
def test_bad_input_names_the_argument_and_leaves_the_pool(device, name, spoil, error):
    pool = torch.zeros(4, 2, 16, 16, device=device)
    arguments = requests(device, [2, 3])
    arguments |= {"final_states_out": pool, "final_state_indices": torch.arange(2, device=device)}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^mamba_chunk_scan_combined_varlen: {name} must .*, got "):
        mamba_chunk_scan_combined_varlen(**arguments)
    assert not pool.any()
