import copy

import pytest
import torch

from anymamba.models import MambaConfig, MambaLMHeadModel
from anymamba.models.sampling import penalise_repeats, sample
from tests.support.accuracy import assert_near
from tests.support.layers import exact_copy, randomised, reference_stack

pytestmark = pytest.mark.large


@pytest.fixture(
    params=[{}, {"layer": "Mamba2", "headdim": 8, "d_state": 8}], ids=["mamba", "mamba2"]
)
def model(request, device):
    attention = {"num_heads": 2, "causal": True, "rotary_emb_dim": 4, "d_conv": 3}
    config = MambaConfig(16, 8, 2, 29, request.param, [1], attention, tie_embeddings=False)
    return randomised(MambaLMHeadModel(config)).to(device)


@pytest.fixture
def prompt(device):
    return torch.randint(29, (2, 3)).to(device)


def exact_logits(model, ids):
    wide = exact_copy(model)
    hidden = wide.backbone.embedding(ids.cpu())
    return wide.lm_head(reference_stack(wide.backbone.layers, wide.backbone.norm_f, hidden))


def check_greedy(model, prompt, length, limit=1e-5, **options):
    out = model.generate(
        prompt, length, return_dict_in_generate=True, output_scores=True, **options
    )
    scores, start = torch.stack(out.scores, 1), prompt.shape[1]
    assert torch.equal(out.sequences, torch.cat([prompt, scores.argmax(-1)], 1))
    assert_near(scores, exact_logits(model, out.sequences)[:, start - 1 : length - 1], limit=limit)


def test_logits(model, prompt):
    expected = exact_logits(model, prompt)
    assert expected.shape == (2, 3, 32)
    assert_near(model(prompt).logits, expected)
    assert_near(model(prompt, num_last_tokens=2).logits, expected[:, 1:])


@pytest.mark.parametrize("cg", [False, True])
def test_greedy_generation_follows_the_full_pass(model, prompt, cg):
    check_greedy(model, prompt, 9, cg=cg)
    check_greedy(model, prompt[:, :1], 6, cg=cg)
    check_greedy(model, prompt, 14, cg=cg)
    check_greedy(model, prompt[:1], 6, cg=cg)


def test_a_graph_follows_changes_to_the_model(model, prompt):
    check_greedy(model, prompt, 7, cg=True)
    check_greedy(randomised(model), prompt, 7, cg=True)
    check_greedy(copy.deepcopy(model), prompt, 7, cg=True)
    with torch.autocast(prompt.device.type, torch.bfloat16):
        check_greedy(model, prompt, 7, limit=3e-2, cg=True)
    check_greedy(model.bfloat16(), prompt, 7, limit=3e-2, cg=True)


def test_teacher_streamer_and_stopping(model, prompt):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    taught = torch.tensor([[7, 1, 7, 2], [1, 1, 7, 2]]).to(prompt)
    streamer, teacher = Streamer(), torch.cat([prompt, taught], 1)
    out = model.generate(prompt, 20, teacher_outputs=teacher, eos_token_id=7, streamer=streamer)
    assert torch.equal(out, teacher[:, :6])
    assert streamer.pop() == "end"
    assert torch.equal(torch.cat(streamer, 1), out.cpu())


def test_vocabulary_limit_and_repetition_penalty(model, prompt):
    assert model.generate(prompt, 30, top_k=0, vocab_size=3)[:, 3:].max() < 3
    out = model.generate(prompt, 8, repetition_penalty=1e6)
    assert all(
        token not in row[:at] for row in out.tolist() for at, token in list(enumerate(row))[3:]
    )
    assert torch.equal(model.generate(prompt, 2), prompt)


def test_the_penalty_moves_both_signs_down():
    out = penalise_repeats(torch.tensor([[2.0, -2.0, 3.0]]), torch.tensor([[0, 1, 1, 9]]), 2.0)
    assert out.tolist() == [[1.0, -4.0, 3.0]]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"top_k": 1}, [0, 0, 1, 0]),
        ({"top_k": 2}, [0, 3, 4, 0]),
        ({"top_k": 99, "temperature": 0.5}, [1, 9, 16, 4]),
        ({"top_k": 3, "top_p": 0.75}, [0, 3, 4, 0]),
        ({"top_k": 0}, [1, 3, 4, 2]),
        ({"top_k": 0, "top_p": 0.75}, [0, 3, 4, 2]),
        ({"top_k": 0, "min_p": 0.6}, [0, 3, 4, 0]),
    ],
)
def test_sampling_frequencies(options, weights):
    logits = torch.tensor([1.0, 3, 4, 2]).log() + 10 * torch.randn(20_000, 1)
    before = logits.clone()
    frequencies = sample(logits, **options).bincount(minlength=4) / len(logits)
    expected = torch.tensor(weights) / sum(weights)
    assert torch.equal(frequencies == 0, expected == 0)
    torch.testing.assert_close(frequencies, expected, rtol=0, atol=0.02)
    assert torch.equal(logits, before)


def test_bad_options_are_named(model, prompt):
    with pytest.raises(ValueError, match="at least one token"):
        model.generate(prompt[:, :0], 5)
    with pytest.raises(ValueError, match="temperature must be above 0"):
        model.generate(prompt, 5, top_k=0, temperature=0)
    with pytest.raises(ValueError, match="top_p and min_p must be from 0 to 1"):
        model.generate(prompt, 5, top_k=0, top_p=2)
