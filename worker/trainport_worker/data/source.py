"""The interface of a data source."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from trainport.kinds import TaskName
from trainport.language import Preview
from trainport.manifest import ColumnType, Spelling
from trainport.metadata import Inputs, Label, ModelMetadata
from trainport_worker.data.dataset import Subset
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.registry import Kind


@dataclass
class Data:
    inputs: Inputs
    """The preprocessing, as it was fitted on the training rows."""
    train: Subset
    validation: Subset
    """It may be empty."""
    task: TaskName
    """The spec's, or else what the targets imply."""
    classes: list[Label] | None = None
    target_size: int = 1
    """How many values a row's target has."""
    has_fixed_shapes: bool = True
    """Whether micro-batches differ only in their number of rows."""
    columns: dict[str, ColumnType] = field(default_factory=dict)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    preview: Callable[[], Preview] | None = None
    trained: ModelMetadata | None = None
    """Of a finished model that is only to be scored on `validation`. Nothing is then fitted."""


class DataSource(Kind, ABC):
    """Its `names` are values of `dataset.name`, or kinds of upload."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.spec = context.spec

    @abstractmethod
    def load(self) -> Data:
        """Every rank calls it, and must get the same rows."""

    def evaluation(self, trained: ModelMetadata) -> Data:
        """All the rows that have a target, as that model reads them."""
        raise NotImplementedError
