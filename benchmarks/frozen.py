"""A frozen model with its defaults, against scikit-learn's logistic regression on the features that
timm and transformers themselves give. Both learn from --rows images of the zip that --cifar10
names, and are scored on as many of its test images. The peer has standardised features, and a C
chosen by cross-validation. Nothing is timed.
"""

import io
import random
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.accuracy import download
from benchmarks.harness import Bench, CannotRun, judge, show, upload_dataset

TRIALS = 1
_ROWS = 1000
_LONGEST_SECONDS = 6 * 3600
_MODELS = {"timm": "timm/resnet18.a1_in1k", "huggingface": "facebook/dinov2-small"}

Part = dict[str, bytes]
Backbone = Callable[[list[Image.Image]], torch.Tensor]


def run(bench: Bench) -> None:
    if not bench.cifar10:
        print("  skipped: give --cifar10 a zip of CIFAR-10 images in class folders")
        return
    train, test = _parts(bench.cifar10, bench.rows or bench.size(_ROWS, 50))
    with zipfile.ZipFile(archive := bench.folder / "part.zip", "w") as packed:
        for name, content in (train | test).items():
            packed.writestr(name, content)
    for repo in _MODELS.values():
        shutil.copytree(download(repo), bench.folder / "models" / repo)
    with bench.cluster(2, data_root=bench.folder / "models") as cluster:
        dataset = upload_dataset(cluster, archive)["id"]
        jobs = {
            name: [
                cluster.submit(
                    {"dataset": dataset, "model": {"name": name, "repo": repo, "freeze": True}}
                )
                for _ in range(bench.trials)
            ]
            for name, repo in _MODELS.items()
        }
        for name, repo in _MODELS.items():
            backbone = (_timm if name == "timm" else _dinov2)(bench.folder / "models" / repo)
            peer = _logistic_regression(backbone, train, test)
            ended = [cluster.wait(job_id, _LONGEST_SECONDS) for job_id in jobs[name]]
            if errors := [job["error"] for job in ended if job["status"] != "succeeded"]:
                raise CannotRun(f"a job has failed: {errors[0]}")
            ours = show(repo, [job["best"]["metrics"]["val_accuracy"] for job in ended], "", 4)
            last = [cluster.metrics(job["id"])[-1]["metrics"]["val_accuracy"] for job in ended]
            show("  after the last epoch", last, "", 4)
            show("  logistic regression", [peer], "", 4)
            judge("at most a point below it", met=round(peer - ours, 6) <= 0.01)


def _parts(archive: Path, rows: int) -> tuple[Part, Part]:
    """With the same number of each class."""
    parts: dict[str, Part] = {"train": {}, "test": {}}
    with zipfile.ZipFile(archive) as packed:
        folders: dict[tuple[str, ...], list[str]] = {}
        for name in sorted(name for name in packed.namelist() if Path(name).suffix):
            folders.setdefault(Path(name).parts[-3:-1], []).append(name)
        for (part, *_), names in ((key, names) for key, names in folders.items() if key):
            if part in parts:
                picked = random.Random(0).sample(names, min(len(names), rows // 10))
                parts[part] |= {name: packed.read(name) for name in picked}
    if not all(parts.values()):
        raise CannotRun(f"{archive.name} needs the folders train/CLASS and test/CLASS")
    return parts["train"], parts["test"]


def _timm(folder: Path) -> Backbone:
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda images: model(torch.stack([prepare(image) for image in images]))


def _dinov2(folder: Path) -> Backbone:
    import transformers

    model: Any = transformers.AutoModel.from_pretrained(folder).eval()
    prepare = transformers.AutoImageProcessor.from_pretrained(folder)

    def features(images: list[Image.Image]) -> torch.Tensor:
        """What transformers' own classifier is given."""
        tokens = model(**prepare(images, return_tensors="pt")).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    return features


def _logistic_regression(backbone: Backbone, train: Part, test: Part) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    @torch.no_grad()
    def rows(part: Part) -> tuple[np.ndarray, list[str]]:
        images = [Image.open(io.BytesIO(content)).convert("RGB") for content in part.values()]
        chunks = [backbone(images[first : first + 8]) for first in range(0, len(images), 8)]
        return torch.cat(chunks).numpy(), [Path(name).parent.name for name in part]

    search = GridSearchCV(LogisticRegression(max_iter=2000), {"C": np.logspace(-3, 1, 5)})
    return float(make_pipeline(StandardScaler(), search).fit(*rows(train)).score(*rows(test)))
