"""Packed rows give the losses and gradients of each row alone under plain transformers."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.language import SYSTEM, assistant, orders, plain_losses, user
from trainport_worker.data.chats.packing import pack
from trainport_worker.data.chats.tokens import Sequence
from trainport_worker.models.huggingface import scoring

LONG = {"messages": [SYSTEM, user("soup " * 40), assistant("one soup " * 20)]}
ROWS = [*orders(4), LONG]


def row_losses(job, rows):
    inputs, targets = job.task.load(job.data.train.dataset, torch.tensor(rows), training=False)
    return -targets.sums(job.model.as_called()(*inputs).log_probabilities)[:, 0]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.lists(st.integers(255, 257), min_size=2, max_size=9), min_size=1, max_size=6))
def test_each_sequence_is_a_path_and_each_beginning_stands_once(rows):
    packed = pack([Sequence(np.int32(row), np.arange(len(row)) > 0, 0) for row in rows])
    beginnings = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
    assert len(packed.ids) == len(beginnings)
    assert packed.labels.tolist() == [token for row in rows for token in row[1:]]
    assert packed.ids[packed.predictors].tolist() == [token for row in rows for token in row[:-1]]
    cells = torch.cat([group.flatten() for group in packed.paths])
    assert cells[packed.places].tolist() == list(range(len(packed.ids)))
    lines = [line for group in packed.paths for line in group]
    for row in rows:
        paths = [line[: len(row) - 1] for line in lines]
        path = next(path for path in paths if packed.ids[path].tolist() == row[:-1])
        assert packed.positions[path].tolist() == list(range(len(row) - 1))


@pytest.mark.parametrize(
    ("family", "options", "packs"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 24}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}, True),
        ("gpt2", {"head_dim": None, "resid_pdrop": 0.5}, True),
        ("mamba", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_the_loss_is_the_models_own(set_up, family, options, packs):
    job = set_up(ROWS, build=True, family=family, **options)
    assert job.model.scorer.packs == packs
    assert ("not_packed" in job.warnings) != packs
    plain = transformers.AutoModelForCausalLM.from_pretrained(job.folder)
    wanted = torch.stack([plain_losses(plain, job.folder, row["messages"]).sum() for row in ROWS])
    job.model.as_called().eval()
    torch.testing.assert_close(row_losses(job, range(len(ROWS))), wanted, rtol=1e-5, atol=1e-4)


def test_a_leak_between_rows_is_found_where_rounding_could_hide_it(set_up, monkeypatch):
    monkeypatch.setattr("trainport_worker.tasks.language._TOLERANCE_IN_FP32", 100)
    job = set_up(ROWS, build=True, family="lfm2", layer_types=["conv", "full_attention"])
    assert not job.model.scorer.packs


def test_changing_one_row_leaves_the_loss_of_another(set_up):
    job = set_up(ROWS, build=True)
    beside_one, beside_other = row_losses(job, [0, 1]), row_losses(job, [0, 4])
    assert beside_one[0].item() == pytest.approx(beside_other[0].item(), rel=1e-6)
    assert beside_one[1].item() != pytest.approx(beside_other[1].item(), rel=0.1)


def test_the_gradient_is_that_of_the_rows_one_by_one_also_with_logits_in_chunks(
    set_up, monkeypatch
):
    monkeypatch.setattr(scoring, "MAX_LOGITS_AT_ONCE", 7 * 340)
    job = set_up(ROWS, build=True)
    row_losses(job, range(len(ROWS))).sum().backward()
    plain = transformers.AutoModelForCausalLM.from_pretrained(job.folder)
    for row in ROWS:
        plain_losses.__wrapped__(plain, job.folder, row["messages"]).sum().backward()
    for name, weights in plain.named_parameters():
        own = job.model.module.get_parameter(name).grad
        torch.testing.assert_close(own, weights.grad, rtol=1e-4, atol=1e-3)


def test_memory_does_not_follow_length_times_vocabulary(set_up, monkeypatch):
    vocabulary, chunk = 20_000, 8
    monkeypatch.setattr(scoring, "MAX_LOGITS_AT_ONCE", chunk * vocabulary)
    job, kept = set_up(ROWS, build=True, vocab_size=vocabulary), []

    def keep(tensor):
        kept.append(tensor.detach())
        return kept[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        row_losses(job, range(len(ROWS)))
    weights = {each.data_ptr() for each in job.model.module.parameters()}
    logits = {t.data_ptr(): t.numel() for t in kept if vocabulary in t.shape}
    assert job.data.preview().scored_tokens > 5 * chunk
    assert 0 < sum(size for at, size in logits.items() if at not in weights) <= chunk * vocabulary


def test_norms_and_biases_do_not_decay_and_tied_weights_are_saved_once(set_up):
    model = set_up(ROWS, build=True, tie_word_embeddings=True, attention_bias=True).model
    spared = {
        name.split(".", 3)[-1] for name in model.trained_parameters() if not model.decays(name)
    }
    assert {"input_layernorm.weight", "self_attn.q_proj.bias"} <= spared
    assert all("norm" in name or "bias" in name or name == "weight" for name in spared)
    assert "lm_head.weight" not in model.saved_state()
    model.load_saved_state({name: 2 * each for name, each in model.saved_state().items()})
    assert model.module.lm_head.weight is model.module.model.embed_tokens.weight
