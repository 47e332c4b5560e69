"""Tiny repositories are made here, in the worker's offline copy of the Hub."""

import json

import pytest
import torch

from tests.support.cluster import on
from tests.support.hub import COMMIT, repository, write_bert, write_vit
from tests.support.plain_loop import weights_of
from tests.support.uploads import coloured_images, documented, predict, reviews, upload, zipped


def test_text_is_fine_tuned_and_the_repositorys_code_never_runs(cluster, tmp_path, monkeypatch):
    folder = repository(cluster, "bert")
    write_bert(folder)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    own_code = {
        "AutoModelForSequenceClassification": "own.Model",
        "AutoTokenizer": ["own.A", "own.B"],
    }
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": own_code}))

    rows = reviews(200, ["good"], ["bad"], ["the", "film"], " ")
    dataset = {"id": upload(cluster, rows), "target": "label", "text": "review"}
    model = {"name": "huggingface", "repo": "tests/bert"}
    spec = {"dataset": dataset, "model": model, "optimizer": {"lr": 0.01}, "epochs": 12, "seed": 1}
    job = cluster.run(spec | on("ddp", 2))
    assert job["best"]["metrics"]["val_accuracy"] == 1
    texts = ["the good film " * 50, "the film the bad film the film"]
    assert [row["prediction"] for row in predict(cluster, job, texts)] == [1, -1]
    by_hand = documented(cluster, job, tmp_path, monkeypatch)["classify_text"]
    assert [by_hand(text) for text in texts] == [1, -1]
    assert not (tmp_path / "ran").exists()

    # The branch moves on, to a commit that nothing could be trained from.
    assert job["spec"]["model"]["revision"] == COMMIT
    repository(cluster, "bert", commit="1" * 40).mkdir()
    cluster.call("POST", f"/v1/jobs/{job['id']}/resume", json={"epochs": 13})
    assert cluster.wait(job["id"])["status"] == "succeeded"


def test_images_take_their_size_from_the_repository_and_the_body_can_be_frozen(cluster):
    trained = write_vit(repository(cluster, "vit"))
    model = {"name": "huggingface", "repo": "tests/vit", "freeze": True}
    spec = {"dataset": upload(cluster, zipped(coloured_images(10))), "model": model, "seed": 1}
    job = cluster.run(spec | {"optimizer": {"lr": 0.05}, "epochs": 10} | on("dp", 2))
    assert job["best"]["metrics"]["val_accuracy"] == 1
    before, after = trained.state_dict(), weights_of(cluster, job)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["classifier.weight", "classifier.bias"]


@pytest.mark.parametrize("repo", ["tests/absent", "/etc"])
def test_a_repository_that_cannot_be_had_is_named(cluster, repo):
    model = {"name": "huggingface", "repo": repo}
    job = cluster.wait(cluster.submit({"dataset": "fashion_mnist", "model": model}))
    assert job["error"]["code"] == "invalid_model"
    assert f"could not fetch {repo!r}" in job["error"]["message"]
