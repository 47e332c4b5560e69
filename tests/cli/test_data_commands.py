import csv
import io
import json
import re

import pytest
from PIL import Image

from tests.cli.commands import call, in_terminal
from tests.client.stand_ins import serving

ODD = "[/b]\x1b]0;x\x07"
TABLE = "size;label;shade\n" + "".join(
    f"{n},5;{'big' if n > 20 else 'small'};{'' if n == 3 else 'red' if n % 2 else 'blue'}\n"
    for n in range(40)
)


@pytest.fixture(scope="module")
def uploaded(cluster):
    return call("upload", "-", "--name", "sizes", "--url", cluster.url, input=TABLE).stdout


@pytest.fixture(scope="module")
def trained(cluster, uploaded):
    """A job made from the spec that `upload` suggests."""
    spec = json.loads(re.search(r"(?m)^ +(\{.*)", uploaded)[1])
    return cluster.run(spec | {"model": "linear", "epochs": 20, "optimizer": {"lr": 0.3}})["id"]


def test_upload_says_what_was_understood_and_datasets_says_it_again(trainport, uploaded):
    dataset_id = uploaded.split()[0]
    assert "sizes: 40 rows, 3 columns" in uploaded
    assert re.search(r"(?m)^size +number +0 +40 different", uploaded)
    assert re.search(r"(?m)^shade +category +1 +blue, red", uploaded)
    assert trainport("datasets", dataset_id).stdout == uploaded
    assert re.search(rf"{dataset_id} +table +40 .* sizes", trainport("datasets").stdout)


def test_predictions_come_as_a_table_as_json_or_as_csv(trainport, trained, tmp_path):
    rows = "key,size,shade\nfirst,1.5,red\nsecond,39.5,\n"
    arguments = ["predict", trained, "-", "--keep", "key", "--keep", "shade"]
    shown = trainport(*arguments, input=rows).stdout
    assert re.fullmatch(
        r"key +shade +prediction +probability\nfirst +red +small +\S+\nsecond +big +\S+\n", shown
    )
    listed = json.loads(trainport(*arguments, "--json", input=rows).stdout)
    assert [(row["key"], row["prediction"]) for row in listed] == [
        ("first", "small"),
        ("second", "big"),
    ]
    saved = csv.DictReader(io.StringIO(trainport(*arguments, "-o", "-", input=rows).stdout))
    assert [float(row["probability_big"]) for row in saved] == [
        row["probabilities"]["big"] for row in listed
    ]


def test_a_refusal_names_the_flag_and_leaves_no_file(trainport, trained, tmp_path):
    arguments = ["predict", trained, "-", "--keep", "kye", "-o", tmp_path / "out.csv"]
    result = trainport(*arguments, input="key,size,shade\na,1,red\n", expect=2)
    assert re.search(r"--keep: .*Did you mean 'key'", result.stderr)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_of_images_is_packed_and_what_was_skipped_is_named(cluster, tmp_path):
    for label in ("cat", "dog"):
        (tmp_path / label).mkdir()
        for n in range(2):
            Image.new("RGB", (8, 6), (n, len(label), ord(label[0]))).save(
                tmp_path / label / f"{n}.png"
            )
    (tmp_path / "cat" / "broken.png").write_bytes(b"not an image")
    (tmp_path / "dog" / ODD.replace("/", "")).symlink_to("absent")
    screen = in_terminal("upload", tmp_path, "--url", cluster.url)
    for text in ["━", "4 images, typically 8x6", "2 classes: cat, dog", "broken.png", "nowhere"]:
        assert text in screen
    assert "\x1b]" not in screen


def test_weights_are_stored_unread_and_any_upload_can_be_deleted(trainport, tmp_path):
    (tmp_path / "w.safetensors").write_bytes(b"weights")
    file_id = trainport("upload", tmp_path / "w.safetensors").stdout.split()[0]
    assert re.search(rf"{file_id} +7 bytes .* w.safetensors", trainport("files").stdout)
    assert trainport("delete", file_id).stdout == f"{file_id} deleted\n"
    assert "no file" in trainport("delete", file_id, expect=2).stderr
    assert "`trainport datasets` lists" in trainport("delete", "ds_1", expect=2).stderr
    assert "only --name" in trainport("upload", "-", "--file", "--no-header", expect=2).stderr


def test_a_path_in_place_is_the_services_to_find(trainport):
    result = trainport("upload", "photos", "--in-place", expect=2)
    assert re.match(r"Error: photos: .*--data-root", result.stderr)


def test_users_text_is_never_an_escape_nor_another_row(cluster, uploaded):
    dataset = cluster.call("GET", f"/v1/datasets/{uploaded.split()[0]}").json()
    column = dataset["columns"][0] | {"name": ODD, "values": [ODD + "\nrow"]}
    dataset |= {"name": ODD, "columns": [column], "warnings": [{"code": "", "message": ODD}]}
    page = {"data": [{ODD: "a\nrow", "prediction": {"box": [[0.123456, ODD]]}}]}

    def answer(exchange):
        exchange.reply(200, json.dumps(page if exchange.command == "POST" else dataset).encode())

    with serving(answer) as server:
        shown = call("datasets", "ds_1", "--url", server.url).stdout
        shown += call("predict", "job_1", "-", "--url", server.url, input="a").stdout
    assert shown.count(r"[/b]\x1b]0;x\x07") == 5
    assert '{"box": [[0.1235, ' in shown
    assert not re.search("\x1b|\nrow", shown)
