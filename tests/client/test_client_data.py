import hashlib
import io
import json
import os
import tarfile
import tracemalloc
import uuid

import numpy as np
import pytest

from tests.client.stand_ins import Exchange, serving
from trainport import Client, TrainportError
from trainport.client.forms import BLOCK_BYTES, Form


def test_options_arrive_as_they_were_given(client, tmp_path):
    path = tmp_path / 'caf\udce9 "1"\n.csv'
    path.write_text("title\n1,5;7\n-9;8\n2,5;7\n")
    options = {"columns": ["a,b", "é:"], "types": {"é:": "category"}, "missing": [-9]}
    dataset = client.upload_dataset(path, header=False, skip_rows=1, delimiter=";", **options)
    columns = [(column.name, column.type, column.missing) for column in dataset.columns]
    assert columns == [("a,b", "number", 1), ("é:", "category", 0)]
    assert (dataset.status, dataset.name) == ("ready", "caf_ _1__.csv")
    assert dataset == client.dataset(dataset.id) == next(client.datasets())
    client.delete_dataset(dataset.id)
    assert dataset not in client.datasets()


def test_data_that_cannot_be_read_is_refused_and_not_kept(client, tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n3,4\n")
    before = list(client.datasets())
    with pytest.raises(TrainportError, match="no column 'c'") as raised:
        client.upload_dataset(tmp_path / "a.csv", types={"c": "text"})
    assert (raised.value.status, raised.value.errors[0].field) == (422, "types")
    assert list(client.datasets()) == before


def test_a_file_arrives_whole_without_being_held_in_memory(client, tmp_path):
    path, steps = tmp_path / "weights", []
    path.write_bytes(os.urandom(BLOCK_BYTES + 1) * 24)
    tracemalloc.start()
    try:
        file = client.upload_file(path, on_progress=lambda *step: steps.append(step))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.size_bytes / 3
    assert file.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    assert len(steps) > 10
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1] > file.size_bytes
    client.delete_file(file.id)
    assert file not in client.files()


def test_a_folder_goes_as_a_tar_with_links_followed_and_hidden_files_left_out(tmp_path, caplog):
    long = "猫" * 80
    for name in ["elsewhere/1", f"set/{long}/2", "set/.git/3", "set/.DS_Store"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(name[-1].encode() * 513)
    for name, target in {"dog": "../elsewhere", "loop": ".", "gone": "absent"}.items():
        (tmp_path / "set" / name).symlink_to(target)
    form = Form(tmp_path / "set", {})
    body = b"".join(form.request()["content"])
    assert len(body) == form.size
    with tarfile.open(fileobj=io.BytesIO(body.partition(b"\r\n\r\n")[2])) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    assert files == {"dog/1": b"1" * 513, f"{long}/2": b"2" * 513}
    assert "'loop'" in caplog.text
    assert "'gone'" in caplog.text


@pytest.mark.parametrize("size", [BLOCK_BYTES * 3, BLOCK_BYTES * 5])
def test_a_file_that_changes_on_the_way_is_not_stored(client, tmp_path, size):
    path = tmp_path / uuid.uuid4().hex
    path.write_bytes(bytes(BLOCK_BYTES * 4))
    with pytest.raises(TrainportError, match="changed"):
        client.upload_file(path, on_progress=lambda *_: os.truncate(path, size))
    assert path.name not in [file.name for file in client.files()]


@pytest.mark.parametrize(("name", "message"), [("absent", "not exist"), (".", "no files")])
def test_a_path_without_data_is_refused(client, tmp_path, name, message):
    with pytest.raises(TrainportError, match=message):
        client.upload_dataset(tmp_path / name)


def test_an_upload_that_is_cut_on_the_way_starts_again(cluster, tmp_path, monkeypatch):
    tries = []

    def cut_the_first(exchange):
        tries.append(exchange.path)
        if len(tries) > 1:
            exchange.do_GET()

    monkeypatch.setattr(Exchange, "do_POST", cut_the_first)
    path = tmp_path / uuid.uuid4().hex
    path.write_bytes(bytes(32 * 2**20))  # More than the sockets' buffers take.
    with serving(lambda e: e.reply(*e.ask(cluster.url))) as server, Client(server.url) as client:
        file = client.upload_file(path)
        assert [listed for listed in client.files() if listed.name == path.name] == [file]
        client.delete_file(file.id)
    assert (len(tries), file.size_bytes) == (2, path.stat().st_size)


def test_rows_an_array_and_a_file_give_the_same_predictions(client, finished, tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 10)).astype("float32")
    np.savez(tmp_path / "x.npz", x=x)
    from_rows = [row.prediction for row in client.predict(finished, x)]
    saved = client.predict_to_csv(finished, tmp_path / "x.npz", tmp_path / "new" / "out.csv")
    header, *values = saved.read_text().split()
    assert (header, len(set(values))) == ("prediction", 3)
    assert list(map(float, values)) == pytest.approx(from_rows)


def test_one_row_is_not_taken_for_a_list_of_its_names(client, finished):
    with pytest.raises(TypeError, match="list of rows"):
        client.predict(finished, {"text": "fine"})


def test_predictions_never_replace_their_inputs(client, finished, tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(TrainportError, match="holds the inputs"):
        client.predict_to_csv(finished, tmp_path / "a.csv", tmp_path / "a.csv")


@pytest.mark.parametrize(("status", "code"), [(503, "no_worker"), (502, "errand_failed")])
def test_a_workers_failure_is_not_taken_for_an_outage(status, code):
    problem = json.dumps({"title": "", "status": status, "code": code, "detail": "Why."}).encode()
    with (
        serving(lambda exchange: exchange.reply(status, problem)) as server,
        Client(server.url) as client,
        pytest.raises(TrainportError, match="Why"),
    ):
        client.predict("job_1", ["text"])
    assert len(server.requests) == 1


@pytest.mark.parametrize("sent", [b"graph", b"gr"])
def test_the_onnx_file_is_awaited_though_unlisted_and_then_checked(tmp_path, sent):
    artifacts = []

    def answer(exchange):
        if not exchange.path.endswith("model.onnx"):
            return exchange.reply(200, json.dumps({"data": artifacts}).encode())
        facts = {"name": "model.onnx", "size_bytes": 5, "created_at": "2025-01-01T00:00:00Z"}
        artifacts.append(facts | {"sha256": hashlib.sha256(b"graph").hexdigest()})
        return exchange.reply(200, sent)

    with serving(answer) as server, Client(server.url) as client:
        if sent == b"graph":
            assert client.download("job_1", "model.onnx", to=tmp_path).read_bytes() == sent
        else:
            with pytest.raises(TrainportError, match="damaged"):
                client.download("job_1", "model.onnx", to=tmp_path)
