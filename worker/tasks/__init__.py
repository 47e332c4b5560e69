"""What is trained on. A task supplies rows, and a card that says what model they need."""

from worker.tasks import custom, image_sets, synthetic, uploads
from worker.tasks.context import Context
from worker.tasks.task import Task


def load_task(context: Context) -> Task:
    if context.spec.dataset.id:
        return uploads.load(context)
    if context.spec.dataset.name == "synthetic":
        return synthetic.load(context)
    if context.spec.dataset.name == "custom":
        return custom.load(context)
    return image_sets.load(context)
