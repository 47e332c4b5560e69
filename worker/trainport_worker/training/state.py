"""Where a run stands: everything of a checkpoint that is not a tensor."""

from pydantic import BaseModel

from trainport.kinds import as_cost
from trainport.resources import Epoch
from trainport.spec import EarlyStoppingSpec


class EpochSums(BaseModel):
    """The part of the current epoch that has been trained, over all ranks."""

    batches: int = 0
    loss: float = 0
    weight: float = 0
    train_seconds: float = 0


class RunState(BaseModel):
    epochs: int
    """The total that the run was heading for."""
    epochs_done: int = 0
    step: int = 0
    current: EpochSums = EpochSums()
    best_epoch: int | None = None
    best_val_loss: float | None = None
    best_watched: float | None = None
    """The early-stopping metric's best, with its sign turned so that lower is better."""
    epochs_without_gain: int = 0

    def aim_for(self, epochs: int, stopping: EarlyStoppingSpec | None) -> None:
        """To ask a job that stopped early for more epochs is to renew its patience."""
        if epochs > self.epochs and self.is_out_of_patience(stopping):
            self.epochs_without_gain = 0
        self.epochs = epochs

    def is_out_of_patience(self, stopping: EarlyStoppingSpec | None) -> bool:
        return stopping is not None and self.epochs_without_gain >= stopping.patience

    def close_epoch(self, record: Epoch, stopping: EarlyStoppingSpec | None) -> None:
        self.epochs_done = record.epoch
        self.current = EpochSums()
        if _improves(record.val_loss, self.best_val_loss):
            self.best_epoch, self.best_val_loss = record.epoch, record.val_loss
        if stopping:
            value = record.value_of(stopping.metric)
            watched = value and as_cost(stopping.metric, value)
            if _improves(watched, self.best_watched):
                self.best_watched, self.epochs_without_gain = watched, 0
            else:
                self.epochs_without_gain += 1


def _improves(value: float | None, best: float | None) -> bool:
    return value is not None and (best is None or value < best)
