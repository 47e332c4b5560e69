"""What must be known of each task and strategy without torch. The worker has a class for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

Target = Literal["class", "labels", "number", "text", "pair", "item"]
Goal = Literal["minimize", "maximize"]


@dataclass(frozen=True)
class TaskKind:
    target: Target
    """What it predicts for a row. The first task for a kind of target is its default."""
    losses: tuple[str, ...]
    """The first is the default."""
    metrics: Mapping[str, Goal]
    """What validation measures beside the loss."""
    two_class_metrics: Mapping[str, Goal] = field(default_factory=dict)
    best_by: str = "val_loss"
    """The kept weights are those of the validation at which this was best."""

    @property
    def is_language(self) -> bool:
        """It tunes a language model, on rows that are packed into one."""
        return self.target in ("text", "pair")


TASKS = {
    "classification": TaskKind(
        target="class",
        losses=("cross_entropy", "binary_cross_entropy"),
        metrics={"val_accuracy": "maximize", "val_f1": "maximize"},
        two_class_metrics={"val_auc": "maximize"},
    ),
    "regression": TaskKind(
        target="number",
        losses=("mse", "l1", "huber"),
        metrics={"val_rmse": "minimize", "val_mae": "minimize"},
    ),
    "multilabel": TaskKind(
        target="labels",
        losses=("binary_cross_entropy",),
        metrics={"val_micro_f1": "maximize", "val_f1": "maximize", "val_accuracy": "maximize"},
    ),
    "generation": TaskKind(
        target="text",
        losses=("cross_entropy",),
        metrics={"val_perplexity": "minimize", "val_token_accuracy": "maximize"},
    ),
    "preference": TaskKind(
        target="pair",
        losses=("dpo",),
        metrics={"val_reward_accuracy": "maximize", "val_reward_margin": "maximize"},
    ),
    "ranking": TaskKind(
        target="item",
        losses=("softmax",),
        metrics={"val_ndcg_at_10": "maximize", "val_recall_at_10": "maximize"},
        best_by="val_ndcg_at_10",
    ),
}


@dataclass(frozen=True)
class StrategyKind:
    many_devices: bool
    rank_per_device: bool
    """Each device has a process of its own, so the devices may lie on several workers."""
    refuses: tuple[str, ...] = ()
    """The switches of a job that it cannot honour."""
    cuts_rows: bool = False
    """It cuts a micro-batch's tensors into rows, which packed text does not have."""
    shards: bool = False
    """Each rank holds only its part of the weights, the gradients and the optimizer's state."""

    def ranks(self, devices: int) -> int:
        return devices if self.rank_per_device else 1


STRATEGIES = {
    "single": StrategyKind(many_devices=False, rank_per_device=False),
    "dp": StrategyKind(
        many_devices=True,
        rank_per_device=False,
        # A replica of a quantised layer would find its scales only on the first GPU.
        refuses=("compile", "deterministic", "model.quantize"),
        cuts_rows=True,
    ),
    "ddp": StrategyKind(many_devices=True, rank_per_device=True),
    "fsdp": StrategyKind(
        many_devices=True, rank_per_device=True, refuses=("model.quantize",), shards=True
    ),
}

_LOSSES: dict[str, Goal] = {"val_loss": "minimize", "loss": "minimize"}
METRICS = _LOSSES | {
    name: goal
    for task in TASKS.values()
    for name, goal in {**task.metrics, **task.two_class_metrics}.items()
}

# pydantic checks these against the tables, which a type checker cannot read.
if TYPE_CHECKING:
    TaskName = str
    LossName = str
    Metric = str
    Strategy = str
    StrategyOrAuto = str
else:
    TaskName = Literal[*TASKS]
    LossName = Literal[*(name for task in TASKS.values() for name in task.losses), "custom"]
    Metric = Literal[*METRICS]
    Strategy = Literal[*STRATEGIES]
    StrategyOrAuto = Literal["auto", *STRATEGIES]


def default_task(target: Target) -> TaskName:
    return next(name for name, task in TASKS.items() if task.target == target)


def validation_metrics(task: TaskName, classes: int) -> list[Metric]:
    kind = TASKS[task]
    return [*kind.metrics, *(kind.two_class_metrics if classes == 2 else ())]


def is_language(task: TaskName | None) -> bool:
    return bool(task and TASKS[task].is_language)


def best_by(task: TaskName | None) -> Metric:
    return TASKS[task].best_by if task else "val_loss"


def as_cost(metric: Metric, value: float) -> float:
    """With its sign turned if need be, so that lower is better."""
    return -value if METRICS[metric] == "maximize" else value
