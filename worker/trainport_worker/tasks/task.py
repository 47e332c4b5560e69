"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from trainport.kinds import TASKS
from trainport.metadata import ModelMetadata
from trainport.reports import Findings
from trainport_worker.data.dataset import Batch, Dataset, Subset
from trainport_worker.data.source import Data
from trainport_worker.models.model import Model
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.registry import Kind


class Task(Kind, ABC):
    """A batch's loss is the sum of its micro-batches' `loss_sum`, over the batch's `weight`.

    So the gradient is the same however a batch is cut and dealt to the ranks.
    """

    usual_row_weight = 1
    """Where `weight` is None, about what a row weighs. It keeps fp16 gradients in range."""

    def __init__(self, data: Data, context: Context) -> None:
        self.loss_name = context.spec.loss.name or TASKS[data.task].losses[0]
        self.metadata = data.trained or ModelMetadata(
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
        """The few numbers that `metrics` needs of each row, in the shape (rows, numbers).

        They are gathered as float32.
        """

    @abstractmethod
    def metrics(self, summaries: Tensor) -> dict[str, float]:
        """From the summaries of all validation rows, on the CPU. Never averaged over ranks."""

    def fit_baseline(self, train: Subset) -> None:
        """Set `metadata.target_means`, if `findings` needs them. Only rank 0 is asked."""

    def findings(self, validation: Subset, summaries: Tensor) -> Findings:
        """What a report says beyond the metrics. Only rank 0 is asked, and it has no model."""
        return Findings()

    @staticmethod
    def predictions(outputs: Any, metadata: ModelMetadata) -> Iterator[dict[str, Any]]:
        """For each row of a forward pass, `prediction` and whatever goes with it, in the user's
        labels and units. A language model has `tasks.writing` in its place."""
        raise NotImplementedError

    def adopt_outputs(self, width: int) -> bool:
        """Whether the task can work with a user's model that returns so many values for a row."""
        return width == self.metadata.outputs

    def inspect(self, model: Model) -> None:
        """Called once the model is on its device, with the weights that training goes on from."""

    def prepare(self, summarize: Callable[[Subset], Tensor]) -> None:
        """Called on every rank before the attempt's first step, with a way to score any rows."""

    def conclude(self) -> None:
        """Called after the last validation, for any warning about what was learnt."""

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for it, on the CPU."""
        return {}

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Called before `prepare`, when the job resumes."""
