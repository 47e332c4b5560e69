"""A job that cannot work on its data is refused at submit, with the field and the fix."""

import pytest

from trainport.defaults import resolve
from trainport.manifest import ArrayFacts, Column, Manifest, Spelling
from trainport.refusal import Refusal
from trainport.spec import JobSpec

ID = "ds_" + "0" * 20


def column(name, kind, distinct, **facts):
    return Column(name=name, type=kind, missing=0, distinct=distinct, **facts)


TABLE = Manifest(
    kind="table",
    rows=100,
    columns=[
        column("id", "number", 100, whole=True, identifier=True),
        column("price", "number", 90),
        column("stars", "number", 20, whole=True, values=list(range(20))),
        column("count", "number", 21, whole=True, values=list(range(21))),
        column("town", "category", 2, values=["a", "b"]),
        column("note", "text", 100),
        column("day", "datetime", 50),
        column("same", "category", 1, values=["x"]),
    ],
)


def resolved(dataset, **job):
    spec = JobSpec(dataset={"id": ID} | dataset, **job)
    return resolve(spec, drawn_seed=1, manifests={ID: TABLE})


@pytest.mark.parametrize(
    ("dataset", "task", "model"),
    [
        ({"target": "stars"}, "classification", "mlp"),
        ({"target": "count"}, "regression", "mlp"),
        ({"target": "town", "text": "note"}, "classification", "ngram_bag"),
        ({"target": "stars", "user": "id", "item": "town"}, "regression", "matrix_factorization"),
        (
            {"target": "town", "exclude": ["price", "stars", "count", "day", "same"]},
            "classification",
            "ngram_bag",
        ),
    ],
)
def test_task_and_model_follow_the_data_and_the_result_can_be_posted_again(dataset, task, model):
    spec = resolved(dataset)
    assert (spec.task, spec.model.name) == (task, model)
    assert resolve(JobSpec(**spec.model_dump()), drawn_seed=2, manifests={ID: TABLE}) == spec


@pytest.mark.parametrize(
    ("dataset", "job", "field", "fix"),
    [
        ({}, {}, "dataset.target", "Use one of: id, price"),
        ({"target": "Prize"}, {}, "dataset.target", "Did you mean 'price'?"),
        ({"target": "day"}, {}, "dataset.target", "Predict a number or a category"),
        ({"target": "same"}, {}, "dataset.target", "fewer than two"),
        ({"target": "price"}, {"task": "classification"}, "dataset.target", "Use regression"),
        ({"target": "town"}, {"task": "regression"}, "dataset.target", "not numbers"),
        ({"target": "town", "features": ["town"]}, {}, "dataset.features", "is the target"),
        ({"target": "town", "features": ["note"]}, {}, "dataset.features", "Name it as `text`"),
        ({"target": "town", "exclude": ["dya"]}, {}, "dataset.exclude", "'day'"),
        ({"target": "stars", "user": "id"}, {}, "dataset.item", "Name a column"),
        ({"target": "town", "augment": True}, {}, "dataset.augment", "Remove it"),
        ({"target": "town", "validation": "held_out"}, {}, "dataset.validation", "fraction"),
        ({"target": "town"}, {"model": "resnet18"}, "model.name", "linear, mlp"),
        ({"target": "town", "text": "note"}, {"model": "huggingface"}, "model.repo", "Name a"),
        ({"target": "town"}, {"loss": {"class_weights": {"c": 2}}}, "loss.class_weights", "a, b"),
    ],
)
def test_refusals(dataset, job, field, fix):
    with pytest.raises(Refusal) as refused:
        resolved(dataset, **job)
    assert refused.value.field == field
    assert fix in refused.value.message


def test_numbers_among_words_are_classes_only_on_request():
    values = ["<0.1", *(f"{n}.5" for n in range(30))]
    dose = column("dose", "category", len(values), values=values)
    table = TABLE.model_copy(update={"columns": [*TABLE.columns, dose]})
    spec = JobSpec(dataset={"id": ID, "target": "dose"})
    with pytest.raises(Refusal, match=r"mixes numbers with '<0\.1'.*the type number"):
        resolve(spec, drawn_seed=1, manifests={ID: table})
    spec = JobSpec(dataset=spec.dataset, task="classification")
    assert resolve(spec, drawn_seed=1, manifests={ID: table}).task == "classification"


def test_arrays_that_are_not_shaped_like_images_are_told_the_shape():
    y = column("y", "number", 2, whole=True, values=[0, 1])
    facts = ArrayFacts(x_shape=[100, 28, 28], x_dtype="uint8", y_shape=[100], y_dtype="int64", y=y)
    manifest = Manifest(kind="arrays", rows=100, arrays=facts)
    with pytest.raises(Refusal, match=r"\(N, C, H, W\).*has \(N, 28, 28\)"):
        resolve(JobSpec(dataset=ID, model="small_cnn"), drawn_seed=1, manifests={ID: manifest})


WORKBOOK, TEXT = Spelling(unit="%", fractions=True), Spelling(unit="%", fractions=False)
PLAIN = Spelling(fractions=False)


def validated_on(name, trained, other):
    def spelled(spelling):
        changed = TABLE.column(name).model_copy(update={"spelling": spelling})
        return TABLE.model_copy(update={"columns": [changed, TABLE.column("town")]})

    other_id = "ds_" + "1" * 20
    spec = JobSpec(dataset={"id": ID, "target": "town", "validation": other_id})
    return resolve(spec, drawn_seed=1, manifests={ID: spelled(trained), other_id: spelled(other)})


@pytest.mark.parametrize(
    ("name", "trained", "other", "cause"),
    [
        ("price", WORKBOOK, PLAIN, "has plain values, and training had numbers in '%'"),
        ("price", PLAIN, TEXT, "has numbers in '%', and training had plain values"),
        ("price", Spelling(), WORKBOOK, "has numbers in '%'"),
        ("day", Spelling(zoned=False), Spelling(zoned=True), "has dates with a UTC offset"),
        ("day", Spelling(zoned=True), Spelling(zoned=False), "has dates without a UTC offset"),
        ("day", Spelling(), Spelling(time_of_day=True), "has times of day"),
    ],
)
def test_a_validation_upload_whose_values_mean_something_else_is_refused(
    name, trained, other, cause
):
    with pytest.raises(Refusal, match=f"'{name}' {cause}"):
        validated_on(name, trained, other)


@pytest.mark.parametrize(
    ("trained", "other"),
    [(WORKBOOK, TEXT), (TEXT, WORKBOOK), (TEXT, PLAIN), (Spelling(), Spelling(unit="%"))],
)
def test_percentages_validate_each_other_and_old_uploads_go_together_as_they_did(trained, other):
    assert validated_on("price", trained, other).dataset.features == ["price"]
