"""With no GPU at hand, catches a tensor left on the CPU and a step that waits for the device."""

from contextlib import nullcontext

import pytest
import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support.in_process import build_model, ingest, request_for
from tests.support.uploads import coloured_images, houses, ratings, reviews, to_csv, zipped
from trainport.catalogue import MODELS
from trainport.defaults import place, resolve
from trainport.metadata import ImageInputs, ModelMetadata
from trainport.spec import JobSpec
from trainport_worker.data import load_data
from trainport_worker.models import initial_model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.group import RankGroup
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.strategies import STRATEGIES
from trainport_worker.tasks import TASKS
from trainport_worker.training.gradients import Gradients
from trainport_worker.training.updater import Updater

UPLOAD = "ds_" + "0" * 20
CLASSES = {"name": "synthetic", "classes": 2}
IMAGES = {"name": "fashion_mnist", "augment": True}
JOBS = {
    "regression": {"dataset": "synthetic", "loss": "huber", "max_grad_norm": 1},
    "binary": {"dataset": CLASSES, "loss": "binary_cross_entropy", "deterministic": True},
    "weighted": {
        "model": {"name": "mlp", "dropout": 0.1, "batch_norm": True},
        "dataset": CLASSES,
        "loss": {"class_weights": "balanced", "label_smoothing": 0.1},
        "optimizer": {"name": "sgd", "momentum": 0.9},
    },
    "small_cnn": {"dataset": IMAGES},
    "convnet": {"model": "convnet", "dataset": IMAGES},
    "fast_cnn": {"model": "fast_cnn", "dataset": IMAGES, "optimizer": "adamw"},
    "resnet18": {"model": "resnet18", "dataset": IMAGES | {"image_size": 40}},
    "table": {"dataset": {"id": UPLOAD, "target": "price"}},
    "text": {"dataset": {"id": UPLOAD, "target": "label", "text": "review"}},
    "ratings": {"dataset": {"id": UPLOAD, "target": "stars", "user": "who", "item": "what"}},
    "ranking": {"dataset": {"id": UPLOAD, "user": "who", "item": "what"}, "loss": {"negatives": 3}},
    "labels": {"dataset": {"id": UPLOAD, "target": "tags"}, "task": "multilabel"},
    "photos": {"dataset": {"id": UPLOAD, "augment": True}},
}
UPLOADS = {
    "table": to_csv(houses(20)),
    "text": to_csv(reviews(20, ["good"], ["bad"], ["so", "it"], " ")),
    "ratings": to_csv(ratings(5, 5)),
    "ranking": to_csv(ratings(20, 8)),
    "labels": to_csv([{"size": n % 7 / 2, "tags": ["a", "a|b", "c"][n % 3]} for n in range(20)]),
    "photos": zipped(coloured_images(4)),
}


class MetaHardware(Hardware):
    """A meta tensor mixes with no other, and has no value that the host could wait for."""

    def __init__(self):
        self.device = torch.device("meta")

    def upload(self, tensor):
        return tensor.to(self.device)

    def has_room_for(self, tensor):
        return True


@pytest.fixture(scope="module", params=JOBS)
def launch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch")
    data = ingest(UPLOADS[request.param], folder) if request.param in UPLOADS else None
    spec = resolve(
        JobSpec(**JOBS[request.param], batch_size=8, micro_batch_size=4),
        drawn_seed=1,
        manifests={UPLOAD: data.manifest} if data else {},
    )
    return request_for(place(spec, devices=1, accelerator="cuda", has_bf16=True), folder, data)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="2.9 needs a driver even for a fake GPU")
@pytest.mark.parametrize("resident", [True, False])
def test_forward_and_loss_run_on_a_fake_gpu(launch, resident, monkeypatch):
    hardware = CudaHardware(0, warn=print)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**40 * resident, 2**40))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    move = torch.Tensor.to

    def move_and_fake(tensor, *arguments, **options):
        """What is prepared on the CPU stays real until it goes to the GPU."""
        if hardware.device not in arguments:
            return move(tensor, *arguments, **options)
        with fake:
            return move(tensor, hardware.device)

    monkeypatch.setattr(torch.Tensor, "to", move_and_fake)
    context = Context(launch, hardware, print)
    data = load_data(context)
    task = TASKS[data.task](data, context)
    rows = data.train.indices[:4]
    # Texts and histories are padded on the CPU, to a length that is read from real values.
    with nullcontext() if task.metadata.inputs.kind in ("ngrams", "interactions") else fake:
        inputs, targets = task.load(data.train.dataset, rows, training=True)
    with fake, torch.no_grad():
        with hardware.device:
            model = build_model(task.metadata)
        outputs = model.eval()(*inputs)
        assert task.loss_sum(outputs, targets).device == hardware.device
        assert task.summarize(outputs, targets).device == hardware.device


def test_a_whole_step_runs_on_meta(launch, monkeypatch):
    # Meta has no fused optimizers.
    for name in ("SGD", "AdamW"):
        real = getattr(torch.optim, name)
        monkeypatch.setattr(
            torch.optim, name, lambda *args, fused, real=real, **options: real(*args, **options)
        )
    context = Context(launch, MetaHardware(), print)
    data = load_data(context)
    task = TASKS[data.task](data, context)
    model = initial_model(task.metadata, context)
    strategy = STRATEGIES["single"](model, launch, context.hardware, RankGroup())
    updater = Updater(strategy, launch.spec)
    gradients = Gradients(launch.spec, task, strategy)
    sums = gradients.compute(data.train.dataset, data.train.indices[:8], 0, updater.scaler.scale)
    assert all(weights.grad.is_meta for weights in model.module.parameters())
    updater.step(0.1)
    assert sums.loss.is_meta
    assert sums.weight > 0


def test_the_catalogue_lists_only_models_that_torchvision_has():
    listed = {name for name, model in MODELS.items() if "torchvision" in model.description}
    assert listed == set(torchvision.models.list_models(torchvision.models))


def one_of_each_family():
    families = {}
    for name, model in MODELS.items():
        if model.min_image_size:
            families.setdefault(name.split("_")[0].rstrip("0123456789"), model)
    return [*families.values(), MODELS["squeezenet1_1"]]


@pytest.mark.parametrize("info", one_of_each_family(), ids=lambda info: info.name)
def test_an_image_model_takes_the_smallest_size_that_the_catalogue_promises(info):
    size = info.min_image_size
    inputs = ImageInputs(channels=3, size=size, crop_size=size, mean=[0] * 3, std=[1] * 3)
    model = {"name": info.name} | info.options
    metadata = ModelMetadata(
        model=model, task="classification", inputs=inputs, outputs=7, classes=None
    )
    # These two compute their layout with tensors, which meta cannot do.
    with torch.device("cpu" if info.name.startswith(("regnet", "maxvit")) else "meta"):
        assert build_model(metadata)(torch.empty(2, 3, size, size)).shape == (2, 7)
