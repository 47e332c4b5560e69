"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trainport.kinds import TASKS
from trainport.metadata import ModelMetadata
from trainport_worker.data.dataset import Batch, Dataset
from trainport_worker.data.source import Data
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.registry import Kind


class Task(Kind, ABC):
    """A batch's loss is the sum of its micro-batches' `loss_sum`, over the batch's `weight`.

    So the gradient is the same however a batch is cut and dealt to the ranks.
    """

    def __init__(self, data: Data, context: Context) -> None:
        self.loss_name = context.spec.loss.name or TASKS[data.task].losses[0]
        self.metadata = ModelMetadata(
            model=context.spec.model,
            task=data.task,
            outputs=1,
            classes=data.classes,
            columns=data.columns,
            spellings=data.spellings,
            inputs=data.inputs,
        )
        """The job's `model.json`. A task sets `outputs`, and what its `predictions` will need."""

    def load(self, dataset: Dataset, indices: Tensor, *, training: bool) -> Batch:
        return dataset.load(indices, training=training)

    @abstractmethod
    def loss_sum(self, outputs: Any, targets: Any) -> Tensor:
        """The sum, not the mean, of a micro-batch's losses."""

    def weight(self, dataset: Dataset, indices: Tensor) -> float | None:
        """What the summed loss of these rows is divided by. It may use only the CPU.

        None if that shows only once they are loaded; `loaded_weight` is then asked.
        """
        return len(indices)

    def loaded_weight(self, targets: Any) -> Tensor:
        raise NotImplementedError

    @abstractmethod
    def summarize(self, outputs: Any, targets: Any) -> Tensor:
        """The few numbers that `metrics` needs of each row, in the shape (rows, numbers)."""

    @abstractmethod
    def metrics(self, summaries: Tensor) -> dict[str, float]:
        """From the summaries of all validation rows, on the CPU. Never averaged over ranks."""

    @staticmethod
    @abstractmethod
    def predictions(outputs: Any, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """For each row, `prediction` and whatever goes with it, in the user's labels and units."""

    def adopt_outputs(self, width: int) -> bool:
        """Whether the task can work with a user's model that returns so many values for a row."""
        return width == self.metadata.outputs
