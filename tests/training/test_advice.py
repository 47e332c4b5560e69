"""The share of time spent exchanging gradients, and the advice that follows from it."""

import pytest

from tests.support.cluster import TINY_JOB, on
from trainport.defaults import resolve
from trainport.resources import Epoch
from trainport.spec import JobSpec
from trainport_worker.training.advice import Advisor


@pytest.mark.parametrize("deterministic", [False, True])
def test_waiting_for_a_slow_rank_counts_as_exchange(cluster, deterministic):
    spec = TINY_JOB | {"batch_size": 4, "epochs": 1, "deterministic": deterministic}
    spread = cluster.run(spec | on("ddp", 2) | {"tags": ["spy:dawdle:1"]})
    assert 0 < cluster.metrics(spread["id"])[0]["exchange_share"] <= 1
    assert cluster.metrics(cluster.run(spec)["id"])[0]["exchange_share"] == 0


@pytest.mark.parametrize(
    ("micro_batch_size", "share", "seconds", "codes"),
    [
        (50, 0.6, 3, ["exchange_bound"]),
        (50, 0.4, 3, []),
        (50, 0.9, 1, []),
        (100, 0.9, 3, ["idle_devices"]),
    ],
)
def test_advice_comes_once_and_only_where_it_matters(micro_batch_size, share, seconds, codes):
    spec = resolve(JobSpec(**TINY_JOB, micro_batch_size=micro_batch_size), drawn_seed=0)
    said = []
    advisor = Advisor(spec, 2, lambda code, _: said.append(code))
    facts = {"loss": 1, "samples": 1, "val_samples": 0, "lr": 1, "samples_per_second": 1}
    for epoch in range(4):
        advisor.consider(Epoch(epoch=epoch, seconds=seconds, exchange_share=share, **facts))
    assert said == codes
