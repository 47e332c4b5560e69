"""Ranking and `recommend`. test_contract.py holds the task to the strategies and to resuming."""

import json
import math
from collections import Counter, defaultdict

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from tests.support.clicks import clicks, items_in, recommend
from tests.support.cluster import on, wait_until
from tests.support.in_process import ingest, request_for
from tests.support.plain_loop import assert_same_result, weights_of
from tests.support.uploads import predict, to_csv, upload
from trainport.client import Client
from trainport.defaults import resolve
from trainport.refusal import Refusal
from trainport.spec import JobSpec
from trainport_worker.data import load_data
from trainport_worker.models import initial_model, item_autoencoder
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.tasks import TASKS

COLUMNS = {"user": "who", "item": "what"}
ID = "ds_" + "0" * 20
ROWS = clicks()
TRAIN = [row for place, row in enumerate(ROWS) if place % 4]
# With repeats of training's pairs, a new item and a new user.
LATER = [*ROWS[::4], {"who": 0, "what": "new"}, {"who": 999, "what": "item-1"}]
SMALL = {"model": {"name": "item_autoencoder", "factors": 16}, "epochs": 12, "seed": 1}


def by_user(rows):
    found = defaultdict(set)
    for row in rows:
        found[row["who"]].add(row["what"])
    return found


@pytest.fixture(scope="module")
def dataset(cluster):
    return {"id": upload(cluster, TRAIN), "validation": upload(cluster, LATER)} | COLUMNS


@pytest.fixture(scope="module")
def job(cluster, dataset):
    return cluster.run(SMALL | {"dataset": dataset})


def plain_metrics(ranked_for):
    """By the textbook's definitions, from each user's ranking of all items."""
    seen, gains, recalls = by_user(TRAIN), [], []
    for user, items in by_user(LATER).items():
        if user in seen and (wanted := items - seen[user]):
            top = [item for item in ranked_for(user) if item not in seen[user]][:10]
            found = sum(
                1 / math.log2(2 + place) for place, each in enumerate(top) if each in wanted
            )
            gains.append(found / sum(1 / math.log2(2 + n) for n in range(min(10, len(wanted)))))
            recalls.append(len(wanted & set(top)) / len(wanted))
    return {
        "val_ndcg_at_10": sum(gains) / len(gains),
        "val_recall_at_10": sum(recalls) / len(recalls),
    }


def test_the_metrics_are_those_of_a_plain_ranking_by_the_kept_weights(cluster, job):
    def ranked_for(user):
        (answer,) = recommend(cluster, job, users=[user], k=100, exclude_seen=False)
        assert set(items_in(answer)) == {row["what"] for row in TRAIN}
        return items_in(answer)

    assert job["spec"]["task"] == "ranking"
    assert job["best"]["metrics"] == pytest.approx(plain_metrics(ranked_for), abs=1e-6)
    counts = Counter(item for items in by_user(TRAIN).values() for item in items)
    items = dict.fromkeys(row["what"] for row in TRAIN)
    popularity = plain_metrics(lambda _: sorted(items, key=counts.get, reverse=True))
    path, later = f"/v1/jobs/{job['id']}", {"dataset": job["spec"]["dataset"]["validation"]}
    for reply in (
        cluster.call("GET", f"{path}/report"),
        cluster.call("POST", f"{path}/evaluate", json=later),
    ):
        assert reply.json()["metrics"] == pytest.approx(job["best"]["metrics"], abs=1e-6)
        assert reply.json()["baseline"]["metrics"] == pytest.approx(popularity, abs=1e-6)
    assert job["best"]["metrics"]["val_ndcg_at_10"] > 2 * popularity["val_ndcg_at_10"]


def test_the_best_is_by_ndcg_for_the_worker_the_service_and_early_stopping(cluster, dataset):
    stopping = {"metric": "val_ndcg_at_10", "patience": 3}
    job = cluster.run(SMALL | {"dataset": dataset, "epochs": 60, "early_stopping": stopping})
    epochs = cluster.metrics(job["id"])
    best = max(epochs, key=lambda epoch: epoch["metrics"]["val_ndcg_at_10"])["epoch"]
    assert best != min(epochs, key=lambda epoch: epoch["val_loss"])["epoch"]
    assert best == job["best"]["epoch"] == len(epochs) - 3
    assert best == json.loads(cluster.artifact(job["id"], "model.json"))["epoch"]


def test_users_get_unseen_items_and_strangers_get_popular_ones(cluster, job):
    known, respelt, stranger = recommend(cluster, job, users=[5, " 005.0", "guest"], k=3)
    assert (known["user"], known["popular"], len(known["items"])) == (5, False, 3)
    assert not by_user(TRAIN)[5] & set(items_in(known))
    assert respelt == known | {"user": " 005.0"}
    counts = Counter(item for items in by_user(TRAIN).values() for item in items)
    assert stranger["popular"]
    assert [counts[item] for item in items_in(stranger)] == sorted(counts.values())[::-1][:3]
    assert stranger["items"][0]["score"] == pytest.approx(max(counts.values()) / 60)
    (everything,) = recommend(cluster, job, users=[5], k=1000)
    assert set(items_in(everything)) == counts.keys() - by_user(TRAIN)[5]

    pairs = [{"who": 5, "what": item} for item in (*items_in(known), "unheard of")]
    wanted = [pytest.approx(each["score"], abs=1e-5) for each in known["items"]]
    assert [row["prediction"] for row in predict(cluster, job, pairs)] == [*wanted, None]


def test_similar_items_share_a_taste(cluster, job):
    similar, unknown = recommend(cluster, job, items=["item-2", "unheard of"], k=4)
    assert (similar["item"], similar["popular"], unknown["popular"]) == ("item-2", False, True)
    assert "item-2" not in items_in(similar)
    assert {int(item.removeprefix("item-")) % 4 for item in items_in(similar)} == {2}


def test_an_endpoint_and_the_client_give_the_same(cluster, job):
    users = list(range(300))
    wanted = recommend(cluster, job, users=users)
    with Client(cluster.url) as client:
        client.deploy("shop", job["id"])
        found = client.recommend("shop", users)
        reply = cluster.call("POST", "/v1/endpoints/shop/recommend", json={"users": [1]})
        client.delete_endpoint("shop")
    assert [each.model_dump(exclude_unset=True) for each in found] == wanted
    assert (reply.json()["version"], reply.headers["trainport-version"]) == (1, "1")


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({}, "users"),
        ({"users": [1], "items": ["item-1"]}, "users"),
        ({"users": [True]}, "users"),
        ({"users": [1] * 10_001, "k": 1}, "users"),
        ({"users": [1], "k": 1001}, "k"),
        ({"users": [1] * 201, "k": 1000}, "k"),
    ],
)
def test_a_request_past_the_limits_is_refused(cluster, job, asked, field):
    reply = cluster.http.post(f"/v1/jobs/{job['id']}/recommend", json=asked)
    assert reply.status_code == 422
    assert reply.json()["errors"][0]["field"].startswith(field)


def test_another_task_is_pointed_to_ranking(cluster):
    job = cluster.run({"dataset": "synthetic", "epochs": 1})
    reply = cluster.http.post(f"/v1/jobs/{job['id']}/recommend", json={"users": [1]})
    assert (reply.status_code, reply.json()["code"]) == (409, "not_a_ranking_model")
    assert "task: ranking" in reply.json()["detail"]


def test_onnx_scores_a_history_as_recommend_does(cluster, job):
    items = json.loads(cluster.artifact(job["id"], "model.json"))["inputs"]["items"]
    session = onnxruntime.InferenceSession(cluster.artifact(job["id"], "model.onnx"))
    history = torch.tensor([[*(1 + items.index(item) for item in by_user(TRAIN)[4]), 0]])
    inputs = {"history": history.numpy(), "strengths": (history > 0).float().numpy()}
    ((scores,),) = session.run(None, inputs)
    for each in recommend(cluster, job, users=[4])[0]["items"]:
        assert scores[1 + items.index(each["item"])] == pytest.approx(each["score"], abs=1e-4)


def test_sampled_rivals_do_not_depend_on_the_cut_or_the_ranks(cluster, job, dataset):
    spec = SMALL | {"dataset": dataset, "epochs": 2, "optimizer": {"name": "sgd", "lr": 0.1}}
    sampled = spec | {"loss": {"negatives": 12}}
    whole = cluster.run(sampled)
    assert_same_result(
        cluster, whole, cluster.run(sampled | on("ddp", 2) | {"micro_batch_size": 3})
    )
    assert_same_result(cluster, whole, cluster.run(sampled | on("dp", 2)))
    assert whole["losses"] != cluster.run(spec)["losses"]


def test_init_from_keeps_old_users_and_learns_new_ones_across_a_resume(cluster, job):
    week = [{"who": who, "what": what} for who in (5, 70) for what in ("fresh", "item-1")]
    spec = {"dataset": {"id": upload(cluster, week), "validation": 0}, "init_from": job["id"]}
    spec |= {"batch_size": 16, "schedule": "constant", "optimizer": {"lr": 0.001}}
    calm = cluster.run(spec | {"max_steps": 6})
    assert not calm["warnings"]
    old, both, new = recommend(cluster, calm, users=[4, 5, 70], k=100)
    assert not any(answer["popular"] for answer in (old, both, new))
    assert not {"fresh", *by_user(TRAIN)[5]} & set(items_in(both))
    assert "fresh" in items_in(old)
    before, after = (weights_of(cluster, each, "model.safetensors") for each in (job, calm))
    torch.testing.assert_close(
        after["decoder.weight"][:-1], before["decoder.weight"], rtol=0, atol=0.02
    )
    job_id = cluster.run(spec | {"max_steps": 3})["id"]
    cluster.call("POST", f"/v1/jobs/{job_id}/resume", json={"max_steps": 6})
    assert_same_result(cluster, cluster.wait(job_id), calm)


def test_a_sweep_ranks_by_ndcg_and_stays_readable_to_released_clients(cluster, dataset):
    job = SMALL | {"dataset": dataset, "epochs": 3}
    asked = {"job": job, "parameters": {"optimizer.lr": [0, 0.03]}}
    path = "/v1/sweeps/" + cluster.call("POST", "/v1/sweeps", json=asked).json()["id"]
    wait_until(lambda: cluster.call("GET", path).json()["trials_ended"] == 2, "the trials", 150)
    sweep = cluster.call("GET", path).json()
    assert (sweep["metric"], sweep["ranked_by"]) == ("val_loss", "val_ndcg_at_10")
    assert sweep["best"]["parameters"] == {"optimizer.lr": 0.03}


def resolved(stored, dataset, **job):
    spec = JobSpec(dataset={"id": ID} | dataset, **job)
    return resolve(spec, drawn_seed=1, manifests={ID: stored.manifest})


def loaded(stored, folder, dataset, **job):
    request = request_for(resolved(stored, COLUMNS | dataset, **job), folder, stored)
    context = Context(request, Hardware(), print)
    return load_data(context), context


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return ingest(to_csv(ROWS), tmp_path_factory.mktemp("clicks"))


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    rows = ["a,x,1", "a,x,2", "a,y,1", "a,z,0", "b,x,1", "b,y,", "b,z,7", "c,x,1", ",x,1"]
    return ingest("\n".join(["who,what,plays", *rows]).encode(), tmp_path_factory.mktemp("plays"))


def test_repeats_add_up_and_a_target_is_a_strength_or_a_threshold(played, tmp_path):
    def strengths(name, **dataset):
        (tmp_path / name).mkdir()
        data, _ = loaded(played, tmp_path / name, {"validation": 0} | dataset, task="ranking")
        return data.train.dataset.whole.strengths.tolist()

    assert strengths("clicks") == pytest.approx([math.log2(3), 1, 1, 1, 1, 1, 1])
    assert strengths("plays", target="plays") == [2, 1, 0, 1, 0, 3, 1]
    assert [each > 0 for each in strengths("liked", target="plays", min_target=1)] == [
        *(True, True, False, True, False, True, True)
    ]
    with pytest.raises(JobFailure, match="No user has two liked items"):
        strengths("few", target="plays", min_target=2)


def test_a_repeated_pair_is_on_one_side_of_the_split(stored, tmp_path):
    data, _ = loaded(stored, tmp_path, {"validation": 0.3})
    history, _, wanted = data.validation.dataset.load(data.validation.indices, training=False)[0]
    assert not ((history[:, :, None] == wanted[:, None]) & (wanted[:, None] > 0)).any()
    pairs = sum(map(len, by_user(ROWS).values()))
    assert len(data.train.dataset.log.items) == pairs - round(0.3 * pairs)


def test_the_users_weights_add_up_alike_in_any_order(stored, tmp_path):
    weights = loaded(stored, tmp_path, {})[0].train.dataset.targets
    assert len({weights.roll(turn).cumsum(0)[-1].item() for turn in range(len(weights))}) == 1


def test_a_split_by_time_holds_out_the_pairs_that_first_occur_last(tmp_path):
    rows = ["a,x,1", "a,y,2", "b,x,3", "b,z,4", "a,z,5", "a,x,6"]
    stored = ingest("\n".join(["who,what,at", *rows]).encode(), tmp_path)
    data, _ = loaded(stored, tmp_path, {"validation": 0.2, "split_by": {"time": "at"}})
    history, _, wanted = data.validation.dataset.load(data.validation.indices, training=False)[0]
    assert (history.tolist(), wanted.tolist()) == ([[1, 2]], [[3]])
    # The last row repeats a pair of training's, but after the held-out one.
    assert data.train.dataset.log.strengths.tolist() == [1, 1, 1, 1]
    assert data.train.dataset.whole.strengths[0] > 1


def test_items_that_only_the_held_out_pairs_have_are_warned_of(tmp_path):
    rows = ["a,x,1", "a,y,2", "b,x,3", "b,z,4", "a,z,5", "b,new,6"]
    stored = ingest("\n".join(["who,what,at", *rows]).encode(), tmp_path)
    spec = resolved(stored, COLUMNS | {"validation": 0.33, "split_by": {"time": "at"}})
    warnings = {}
    load_data(Context(request_for(spec, tmp_path, stored), Hardware(), warnings.__setitem__))
    assert "1 more are of items that nobody liked" in warnings["cold_start"]


def test_the_loss_is_torchs_and_blocks_of_items_change_nothing(stored, tmp_path, monkeypatch):
    data, context = loaded(stored, tmp_path, {"validation": 0.3})
    task = TASKS["ranking"](data, context)
    network = initial_model(task.metadata, context).module.eval()
    for subset in (data.train, data.validation):
        inputs, targets = task.load(subset.dataset, subset.indices, training=False)
        history, strengths, wanted = inputs
        scores, total = network(history, strengths), 0
        for row, place in targets.weights.nonzero().tolist():
            item = wanted[row, place]
            assert item not in history[row][strengths[row] > 0]
            rivals = [*set(range(1, 41)) - {*history[row].tolist(), *wanted[row].tolist()}]
            loss = F.cross_entropy(scores[row, [item, *rivals]], torch.tensor(0))
            total += loss.item() * targets.weights[row, place].item()
        with torch.no_grad():
            whole = task.summarize(network(*inputs), targets)
            with monkeypatch.context() as patch:
                patch.setattr(item_autoencoder, "_SCORES_AT_ONCE", 7 * len(subset))
                outputs = network(*inputs)
        assert task.loss_sum(outputs, targets).item() == pytest.approx(total, rel=1e-5)
        assert torch.equal(task.summarize(outputs, targets), whole)


@pytest.mark.parametrize(
    ("dataset", "job", "field"),
    [
        ({"user": "who"}, {}, "dataset.item"),
        ({"user": "who", "item": "who"}, {}, "dataset.item"),
        ({}, {"task": "ranking"}, "dataset.user"),
        (COLUMNS | {"min_target": 3}, {}, "dataset.min_target"),
        (COLUMNS | {"target": "plays", "min_target": 8}, {}, "dataset.min_target"),
        (COLUMNS | {"target": "what"}, {"task": "ranking"}, "dataset.target"),
        (COLUMNS | {"split_by": {"group": "who"}}, {}, "dataset.split_by.group"),
        (COLUMNS | {"text": "what"}, {}, "dataset.text"),
        (COLUMNS, {"model": "matrix_factorization"}, "model.name"),
        (COLUMNS, {"loss": "mse"}, "loss.name"),
        (COLUMNS, {"early_stopping": {"metric": "val_rmse"}}, "early_stopping.metric"),
    ],
)
def test_a_job_that_cannot_rank_is_refused_at_once(played, dataset, job, field):
    with pytest.raises(Refusal) as refusal:
        resolved(played, dataset, **job)
    assert refusal.value.field == field
