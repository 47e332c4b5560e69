"""How good a model is: a job's `report.json`, and the reply to an evaluation."""

from pydantic import JsonValue

from trainport.resources import JobWarning, Measure, Resource
from trainport.spec import DatasetId, Strict

REPORT_FILE = "report.json"
FORMAT_VERSION = 1
MAX_WORST_ROWS = 20
MAX_CONFUSED_CLASSES = 50


class EvaluateRequest(Strict):
    """What to evaluate a job's model on."""

    dataset: DatasetId
    """An upload with the model's inputs and its target. All its rows are used."""


class Baseline(Resource):
    """What a model must beat."""

    description: str
    """What it predicts, in words."""
    prediction: JsonValue = None
    """What it predicts for every row, if that is one thing. It comes from the training rows."""
    metrics: dict[str, Measure]
    """On the same rows as the model's."""


class ClassScores(Resource):
    """How well one class or label is found."""

    label: int | str
    """The class or label."""
    precision: Measure
    """The share of its predictions that are right. Null if it is never predicted."""
    recall: Measure
    """The share of its rows that are found. Null if it has none."""
    f1: Measure
    """Their harmonic mean. Null if it neither occurs nor is predicted."""
    support: int
    """The rows that have it."""


class Confusion(Resource):
    """Which classes are taken for which."""

    labels: list[int | str]
    """All classes in order; of more than 50, the 50 that are in the most mistakes."""
    matrix: list[list[int]]
    """A row for each actual class and a column for each predicted one."""
    has_others: bool = False
    """Whether one more row and column stand for all classes that are not in `labels`."""


class Residuals(Resource):
    """The actual numbers less the predicted ones."""

    mean: Measure
    """Above zero if the model predicts too little."""
    std: Measure
    """Their standard deviation."""
    r2: Measure
    """The share of the actual numbers' variance that the model explains."""
    edges: list[float]
    """The edges of a histogram's bins."""
    counts: list[int]
    """The rows in each bin."""
    sample: list[tuple[float, float]]
    """The actual and the predicted number of up to 500 rows, evenly spread."""


class WorstRow(Resource):
    """A row that the model did badly on."""

    row: int | None = None
    """Its place in the data, from 1. A file's header and empty lines are not counted."""
    file: str | None = None
    """An image's path in its archive or folder."""
    error: Measure
    """For a number, how far off it is. Otherwise the row's loss."""
    actual: JsonValue = None
    """Its target."""
    prediction: JsonValue = None
    """What the model made of it."""
    probability: Measure = None
    """How sure the model was of that class."""
    values: dict[str, JsonValue] = {}
    """Its cells in up to 50 columns, each cut at 1,000 characters."""
    picture: str | None = None
    """An image, at most 128 pixels a side, as a `data:` URL."""


class Findings(Resource):
    """The parts of a report that differ from task to task."""

    baseline: Baseline | None = None
    """Null where there is none to be had cheaply."""
    classes: list[ClassScores] = []
    """For classification and multilabel, in order."""
    confusion: Confusion | None = None
    """For classification."""
    residuals: Residuals | None = None
    """For regression."""
    worst: list[WorstRow] = []
    """Up to 20, the worst first."""


class Scored(Resource):
    """What was measured, and on what."""

    format_version: int = FORMAT_VERSION
    """The version of this format."""
    job_id: str
    """The job."""
    task: str
    """Its task."""
    dataset: str | None
    """The upload that the rows are from; null for other data."""
    rows: int
    """How many rows were scored."""
    epoch: int | None
    """The epoch that the weights are from."""
    step: int | None
    """And the optimizer step."""
    loss: Measure = None
    """The job's validation loss there. Null in an evaluation."""
    metrics: dict[str, Measure]
    """The task's metrics, as in an epoch."""
    warnings: list[JobWarning] = []
    """What was left out or is in doubt."""


class Report(Findings, Scored):
    """How good `model.safetensors` is."""
