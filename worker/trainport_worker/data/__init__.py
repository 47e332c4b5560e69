"""What is trained on. A task supplies rows, and a card that says what model they need."""

from trainport_worker.data import image_sets, synthetic, uploads
from trainport_worker.data.context import Context
from trainport_worker.data.custom import dataset
from trainport_worker.data.source import Task


def load_task(context: Context) -> Task:
    if context.spec.dataset.id:
        return uploads.load(context)
    if context.spec.dataset.name == "synthetic":
        return synthetic.load(context)
    if context.spec.dataset.name == "custom":
        return dataset.load(context)
    return image_sets.load(context)
