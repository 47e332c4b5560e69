"""Where a run stands: everything of a checkpoint that is not a tensor."""

from pydantic import BaseModel

from trainport.kinds import as_cost, best_by
from trainport.resources import Epoch, Measure
from trainport.spec import EarlyStoppingSpec, ResolvedSpec
from trainport_worker.data.dataset import TokenCounts


class LossSums(BaseModel):
    loss: float = 0
    weight: float = 0

    @property
    def mean(self) -> float | None:
        return self.loss / self.weight if self.weight else None


class EpochSums(LossSums):
    """The part of the current epoch that has been trained, over all ranks."""

    batches: int = 0
    tokens: int = 0
    scored_tokens: int = 0
    train_seconds: float = 0
    validation_seconds: float = 0

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.train_seconds if self.tokens and self.train_seconds else None


class RunState(BaseModel):
    epochs: int
    """The total that the run was heading for, as is `max_steps`."""
    max_steps: int | None = None
    epochs_done: int = 0
    step: int = 0
    validated_step: int = 0
    current: EpochSums = EpochSums()
    since_point: LossSums = LossSums()
    grad_norm: Measure = None
    """Of the latest step, if that is to be a point of the curve."""
    best_epoch: int | None = None
    best_step: int | None = None
    best_val_loss: float | None = None
    """Or, where the task chooses its best weights by a metric, that as a cost."""
    best_watched: float | None = None
    """The early-stopping metric's best, with its sign turned so that lower is better."""
    epochs_without_gain: int = 0
    """Counted in validations."""

    def aim_for(self, spec: ResolvedSpec) -> None:
        """To ask a job that stopped early for more is to renew its patience."""
        is_longer = spec.epochs > self.epochs or (spec.max_steps or 0) > (self.max_steps or 0)
        if is_longer and self.is_out_of_patience(spec.early_stopping):
            self.epochs_without_gain = 0
        self.epochs, self.max_steps = spec.epochs, spec.max_steps

    def is_out_of_patience(self, stopping: EarlyStoppingSpec | None) -> bool:
        return stopping is not None and self.epochs_without_gain >= stopping.patience

    def count_step(self, tokens: TokenCounts | None) -> None:
        self.step += 1
        self.current.batches += 1
        if tokens:
            self.current.tokens += tokens.all
            self.current.scored_tokens += tokens.scored

    def add_losses(self, loss: float, weight: float, seconds: float) -> None:
        self.current.train_seconds += seconds
        for sums in (self.current, self.since_point):
            sums.loss += loss
            sums.weight += weight

    def take_validation(self, record: Epoch, spec: ResolvedSpec) -> None:
        self.validated_step = self.step
        cost = _cost(record, best_by(spec.task))
        if _improves(cost, self.best_val_loss):
            self.best_epoch, self.best_step = record.epoch, self.step
            self.best_val_loss = cost
        if spec.early_stopping:
            watched = _cost(record, spec.early_stopping.metric)
            if _improves(watched, self.best_watched):
                self.best_watched, self.epochs_without_gain = watched, 0
            else:
                self.epochs_without_gain += 1

    def close_epoch(self) -> None:
        self.epochs_done += 1
        self.current = EpochSums()


def _cost(record: Epoch, metric: str) -> float | None:
    value = record.value_of(metric)
    return value and as_cost(metric, value)


def _improves(value: float | None, best: float | None) -> bool:
    return value is not None and (best is None or value < best)
