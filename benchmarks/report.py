"""A report's figures against scikit-learn's, from the predictions that the job's `predict` gives,
on 1 and 3 ranks. Nothing is timed.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.preprocessing import MultiLabelBinarizer

from benchmarks.harness import Bench, require
from tests.support.cluster import Cluster, on

TRIALS = 1
RANKS = (1, 3)
TARGETS = ("two_classes", "five_classes", "number", "labels")
# Counts must agree exactly. This is for what comes of float32 outputs.
TOLERANCE = 1e-5

Rows = list[dict[str, Any]]
Pairs = Iterator[tuple[str, Any, Any]]


def run(bench: Bench) -> None:
    train, test = make_rows(bench.size(3000, 200), seed=0), make_rows(bench.size(1001, 71), seed=1)
    with bench.cluster(max(RANKS)) as cluster:
        ids = [send(cluster, rows) for rows in (train, test)]
        for target in TARGETS:
            for ranks in RANKS:
                job = cluster.run(job_for(target, *ids) | on("auto", ranks))
                url = f"/v1/jobs/{job['id']}"
                predicted = cluster.call("POST", f"{url}/predict", json={"inputs": test}).json()
                replies = {"report": cluster.call("GET", f"{url}/report")}
                replies["evaluate"] = cluster.call(
                    "POST", f"{url}/evaluate", json={"dataset": ids[1]}
                )
                for route, reply in replies.items():
                    found = gaps(reply.json(), target, train, test, predicted["data"])
                    name = max(found, key=found.__getitem__)
                    require(
                        f"{target} on {ranks}, {route}: all is scikit-learn's (the largest gap, in "
                        f"{name}, is {found[name]:.0e})",
                        found[name] <= TOLERANCE,
                    )


def make_rows(count: int, seed: int) -> Rows:
    """Noisy, so that there are mistakes, and with a class too rare to be predicted."""
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, 4))
    noisy = inputs + random.normal(size=inputs.shape)
    return [
        dict(zip("abcd", x.round(4).tolist(), strict=True))
        | {
            "two_classes": "yes" if y[0] > 0.5 else "no",
            "five_classes": 4 if number % 30 == 7 else int((y + np.arange(4) / 2).argmax()),
            "number": round(1000 * float(np.exp(y[0] / 2)), 2),
            "labels": [
                name for name, value in zip("pqrs", y + np.arange(4) / 3, strict=True) if value > 1
            ],
        }
        for number, (x, y) in enumerate(zip(inputs, noisy, strict=True))
    ]


def send(cluster: Cluster, rows: Rows) -> str:
    content = "\n".join(map(json.dumps, rows))
    return str(cluster.call("POST", "/v1/datasets", files={"file": ("rows", content)}).json()["id"])


def job_for(target: str, train_id: str, test_id: str) -> dict[str, Any]:
    dataset = {"id": train_id, "validation": test_id, "target": target, "features": list("abcd")}
    model, optimizer = {"name": "mlp", "hidden": [16]}, {"lr": 0.05}
    return {"dataset": dataset, "model": model, "optimizer": optimizer, "epochs": 5, "seed": 1}


def gaps(
    report: dict[str, Any], target: str, train: Rows, test: Rows, predictions: Rows
) -> dict[str, float]:
    """For each part of the report, how far it is from scikit-learn's, relative to its size."""
    compare = {"number": _of_numbers, "labels": _of_labels}.get(target, _of_classes)
    known, actual = ([row[target] for row in rows] for rows in (train, test))
    found = {}
    for name, *sides in compare(report, known, actual, predictions):
        ours, theirs = (np.nan_to_num(np.array(side, dtype=float), nan=-1) for side in sides)
        is_alike = ours.shape == theirs.shape
        found[name] = abs(ours - theirs).max() / max(1, abs(theirs).max()) if is_alike else np.inf
    return found


def _of_classes(report: dict[str, Any], known: list[Any], actual: list[Any], rows: Rows) -> Pairs:
    labels, predicted = sorted(set(known)), [row["prediction"] for row in rows]
    shares = np.array([[row["probabilities"][str(label)] for label in labels] for row in rows])
    dummy = DummyClassifier().fit(known, known)
    for side, own, guesses, scores in (
        ("model", report["metrics"], predicted, shares),
        (
            "baseline",
            report["baseline"]["metrics"],
            dummy.predict(actual),
            dummy.predict_proba(actual),
        ),
    ):
        yield f"{side}'s accuracy", own["val_accuracy"], metrics.accuracy_score(actual, guesses)
        yield f"{side}'s F1", own["val_f1"], metrics.f1_score(actual, guesses, average="macro")
        if len(labels) == 2:
            yield f"{side}'s AUC", own["val_auc"], metrics.roc_auc_score(actual, scores[:, 1])
    yield from _by_class(report, actual, predicted)
    yield "confusion", report["confusion"]["matrix"], metrics.confusion_matrix(actual, predicted)
    yield from _worst(report, -np.log(shares[range(len(rows)), list(map(labels.index, actual))]))


def _of_labels(report: dict[str, Any], known: list[Any], cells: list[Any], rows: Rows) -> Pairs:
    coding = MultiLabelBinarizer().fit(known)
    actual, predicted = map(coding.transform, (cells, [row["prediction"] for row in rows]))
    counts = coding.transform(known).sum(0)
    usual = coding.classes_[np.argsort(-counts)[: max(1, round(counts.sum() / len(known)))]]
    for side, own, guesses in (
        ("model", report["metrics"], predicted),
        ("baseline", report["baseline"]["metrics"], coding.transform([usual] * len(rows))),
    ):
        yield f"{side}'s accuracy", own["val_accuracy"], metrics.accuracy_score(actual, guesses)
        for name, average in (("val_f1", "macro"), ("val_micro_f1", "micro")):
            yield f"{side}'s {name}", own[name], metrics.f1_score(actual, guesses, average=average)
    yield from _by_class(report, actual, predicted)
    shares = np.array([list(row["probabilities"].values()) for row in rows])
    yield from _worst(report, -np.log(np.where(actual, shares, 1 - shares)).mean(1))


def _of_numbers(report: dict[str, Any], known: list[Any], actual: list[Any], rows: Rows) -> Pairs:
    predicted = np.array([row["prediction"] for row in rows])
    for side, own, guesses in (
        ("model", report["metrics"], predicted),
        (
            "baseline",
            report["baseline"]["metrics"],
            DummyRegressor().fit(known, known).predict(actual),
        ),
    ):
        yield f"{side}'s RMSE", own["val_rmse"], metrics.root_mean_squared_error(actual, guesses)
        yield f"{side}'s MAE", own["val_mae"], metrics.mean_absolute_error(actual, guesses)
    own, residuals = report["residuals"], actual - predicted
    yield "R2", own["r2"], metrics.r2_score(actual, predicted)
    yield "residuals", [own["mean"], own["std"]], [residuals.mean(), residuals.std()]
    yield (
        "histogram",
        own["counts"],
        np.histogram(residuals, [-np.inf, *own["edges"][1:-1], np.inf])[0],
    )
    yield from _worst(report, abs(residuals))


def _by_class(report: dict[str, Any], actual: Any, predicted: Any) -> Pairs:
    theirs = metrics.precision_recall_fscore_support(actual, predicted, zero_division=np.nan)
    for name, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        yield f"classes' {name}", [each[name] for each in report["classes"]], values


def _worst(report: dict[str, Any], errors: np.ndarray) -> Pairs:
    own = [row["error"] for row in report["worst"]]
    yield "worst errors", own, np.sort(errors)[::-1][:20]
    yield "worst rows", own, errors[[row["row"] - 1 for row in report["worst"]]]
