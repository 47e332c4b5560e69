"""An archive of images with a table of their labels."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.support.uploads import encoded, to_csv, to_xlsx
from trainport.defaults import resolve
from trainport.refusal import Refusal
from trainport.spec import JobSpec

PNG = encoded(Image.new("RGB", (8, 8), "teal"))
IMAGES = {f"pets/images/{name}": PNG for name in ("Ab.png", "007.png", "c.d.PNG")}
LABELS = {"pets/images/007.png": "dog", "pets/images/Ab.png": "cat", "pets/images/c.d.PNG": "owl"}
ROWS = [{"file": path, "label": label} for path, label in reversed(LABELS.items())]
ID = "ds_" + "0" * 20


def labels_of(stored, column="label"):
    return dict(zip(stored.index["path"], stored.cells[column], strict=True))


def job_on(stored, **dataset):
    spec = JobSpec(dataset={"id": ID, **dataset})
    return resolve(spec, drawn_seed=0, manifests={ID: stored.manifest})


def to_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "names",
    [
        ("Ab.png", "007.png", "c.d.PNG"),
        ("Ab", "7", "c.d"),
        ("AB.PNG", "007.jpg", "C.D.png"),
        ("images/Ab.png", "./pets/images/007", r"C:\data\images\c.d.PNG"),
    ],
)
def test_a_name_may_lack_its_folder_or_extension_or_have_another_case(read, zipped, names):
    rows = [
        {"label": label, "x": name}
        for label, name in zip(("cat", "dog", "owl"), names, strict=True)
    ]
    stored = read(zipped(IMAGES | {"pets/my labels.csv": to_csv(rows), "README.txt": "Pets"}))
    assert labels_of(stored) == LABELS
    assert (stored.manifest.kind, stored.manifest.classes) == ("images", None)
    assert stored.warnings.keys() == {"other_files"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", to_xlsx(ROWS)),
        ("a.parquet", to_parquet(ROWS)),
        ("a.json", json.dumps(ROWS)),
        ("a.txt", to_csv(ROWS).replace(b",", b"\t")),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_the_table_may_have_any_format(read, zipped, name, content):
    assert labels_of(read(zipped(IMAGES | {name: content}))) == LABELS


def test_a_first_line_that_names_an_image_is_no_header(read, zipped):
    stored = read(zipped(IMAGES | {"a.csv": to_csv(ROWS).partition(b"\n")[2]}))
    assert labels_of(stored, stored.manifest.columns[1].name) == LABELS


def test_rows_and_images_that_find_no_partner_are_named_and_left_out(read, zipped):
    rows = [*ROWS, {"file": "gone.png", "label": "yak"}, {"file": "broken.png", "label": "elk"}]
    more = {"pets/images/extra.png": PNG, "pets/images/broken.png": b"no"}
    stored = read(zipped(IMAGES | more | {"a.csv": to_csv(rows)}))
    assert labels_of(stored) == LABELS
    assert stored.manifest.column("label").values == ["cat", "dog", "owl"]
    assert "'gone.png'" in stored.warnings["rows_without_image"]
    assert "extra.png'" in stored.warnings["images_without_row"]


def test_numbered_images_are_not_taken_from_the_row_numbers(read, zipped):
    rows = [{"n": n, "image_id": 3 - n, "label": n % 2} for n in range(4)]
    stored = read(zipped({f"{n}.png": PNG for n in range(4)} | {"a.csv": to_csv(rows)}))
    assert stored.cells["label"] == [1, 0, 1, 0]


def test_folders_hold_out_images_and_tell_equal_names_apart(read, refusal, zipped):
    images = {f"{part}/{n}.png": PNG for part in ("train", "val") for n in "ab"}
    rows = [{"file": path, "size": n + 0.5} for n, path in enumerate(images)]
    stored = read(zipped(images | {"all.csv": to_csv(rows)}))
    assert stored.index["split"] == ["train", "train", "validation", "validation"]
    job = job_on(stored, target="size")
    assert (job.task, job.dataset.validation) == ("regression", "held_out")
    bare = "file,label\na,x\nb,y\n"
    assert read(zipped(images | {"train.csv": bare})).index["path"] == [*images][:2]
    assert "fits several images: 'train/a.png'" in refusal(zipped(images | {"all.csv": bare}))


def test_class_folders_keep_their_meaning_beside_any_table(read, zipped):
    images = {f"{kind}/{kind}{n}.png": PNG for kind in ("cat", "dog") for n in range(2)}
    plain = read(zipped(images))
    joined = read(zipped(images | {"a.csv": "file,age\ncat0,1.5\ndog1,2.5\ndog0,9\n"}))
    unusable = read(zipped(images | {"a.csv": "x,y\nq,2\nr,4\n"}))
    assert plain.index == joined.index == unusable.index
    assert job_on(plain) == job_on(joined) == job_on(unusable)
    assert joined.cells["age"] == [1.5, None, 9, 2.5]
    assert job_on(joined, target="age").task == "regression"
    assert "No column of 'a.csv' names the images" in unusable.warnings["unused_table"]


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        ({"a.csv": to_csv(ROWS), "b.csv": to_csv(ROWS)}, "several tables: 'a.csv', 'b.csv'"),
        ({"a.csv": "file,label\nx,cat\ny,dog\n"}, "No column of 'a.csv' names the images"),
        ({"a.csv": "file,label\nAb,cat\nAb,dog\n"}, "'Ab' has several rows"),
        ({"a.csv": "file,label\nAb,cat\nx,dog\n"}, "Fewer than two images"),
        ({"a.csv": ""}, "In 'a.csv': The file is empty"),
    ],
)
def test_a_table_that_cannot_label_the_images_is_refused(refusal, zipped, tables, problem):
    assert problem in refusal(zipped(IMAGES | tables))


def test_a_job_must_name_the_column(read, zipped):
    with pytest.raises(Refusal, match=r"dataset\.target: Name a column here.*label"):
        job_on(read(zipped(IMAGES | {"a.csv": to_csv(ROWS)})))


def test_a_few_images_are_found_in_the_table_of_a_much_larger_set(read, zipped):
    table = "file,label\n" + "".join(f"{n}.png,c{n % 2}\n" for n in range(6000))
    stored = read(zipped({"1.png": PNG, "2.png": PNG, "all.csv": table}))
    assert stored.cells == {"file": ["1.png", "2.png"], "label": ["c1", "c0"]}
