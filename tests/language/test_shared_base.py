"""Adapters that share their base's tensors compute what each does on a base of its own."""

import pytest
import torch

from tests.support.language import orders
from trainport_worker.models.huggingface import LanguageModel
from trainport_worker.programs.serving.loading import _OnSharedBase, _SharedBase

IDS = torch.arange(5, 15)[None]


@pytest.mark.parametrize("quantize", [None, "int8", "nf4"])
@torch.no_grad()
def test_quantised_or_not_and_whichever_runs_first(set_up, monkeypatch, quantize):
    def logits(model):
        return model.module.eval()(input_ids=IDS).logits

    monkeypatch.setattr(_OnSharedBase, "_base", None)
    packing = set_up(orders(4), model={"lora": True, "quantize": quantize}, build=True).model
    own = LanguageModel(packing.metadata, packing.setting)
    base = _SharedBase(own.metadata, own.setting)
    served = [(base, logits(own))]  # A fresh adapter changes nothing.
    for _ in range(2):
        state = {name: torch.randn_like(each) / 10 for name, each in own.saved_state().items()}
        shared = _OnSharedBase(own.metadata, own.setting)
        for model in (own, shared):
            model.load_saved_state(state)
        served.insert(0, (shared, logits(own)))
        for model, wanted in served:
            torch.testing.assert_close(logits(model), wanted)
        assert set(base.module.parameters()) < set(shared.module.parameters())
    assert not torch.allclose(served[0][1], served[1][1])
