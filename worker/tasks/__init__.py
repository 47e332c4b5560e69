"""What is trained on. A task supplies rows, and a card that says what model they need."""

from collections.abc import Callable

from worker.messages import RankOrder
from worker.tasks import image_sets, synthetic
from worker.tasks.task import Task
from worker.training.hardware import Hardware


def load_task(order: RankOrder, hardware: Hardware, warn: Callable[[str, str], None]) -> Task:
    if order.spec.dataset.name == "synthetic":
        return synthetic.load(order.spec, hardware)
    return image_sets.load(order, hardware)
