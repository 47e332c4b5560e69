"""What a comparison's measurements come to, in figures and in one line. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainport.resources import Epoch
from trainport.spec import ModelSpec
from trainport_service.tables.groups import Measurement

WORTH_MORE_DEVICES = 1.05
"""A smaller gain is within what two runs of one job differ by."""
DOUBTFUL_EFFICIENCY = 1.25
"""Caches can take scaling a little past perfect, but seldom this far."""
SAME_LOSS = 1e-4
_PLAIN_MODELS = ("linear", "mlp", "convnet", "ngram_bag", "matrix_factorization")


@dataclass(frozen=True)
class Run:
    """A variant that has succeeded and was timed."""

    parallel: Mapping[str, Any]
    speed: float
    measurement: Measurement

    @property
    def devices(self) -> int:
        return int(self.parallel["devices"])

    @property
    def label(self) -> str:
        return label_of(self.parallel)


def label_of(parallel: Mapping[str, Any]) -> str:
    strategy, devices, nodes = parallel["strategy"], parallel["devices"], parallel["nodes"]
    if strategy == "dp" and parallel["dp_api"] == "functional":
        strategy = "functional dp"
    where = "1 device" if devices == 1 else f"{devices} devices"
    if ids := parallel["device_ids"]:
        where = f"device{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"
    return f"{strategy} on {where}" + (f" of {nodes} workers" if nodes > 1 else "")


def may_differ_under_dp(model: ModelSpec) -> bool:
    """Whether it has, or may have, dropout or BatchNorm."""
    return bool(model.dropout or model.batch_norm) or model.name not in _PLAIN_MODELS


def measure(history: Sequence[tuple[int, Epoch]], micro_batch_size: int | None) -> Measurement:
    """`history` has each epoch as it was reported, with its attempt. Every attempt warms up."""
    latest: dict[int, tuple[Epoch, bool]] = {}
    previous = None
    for attempt, epoch in history:
        latest[epoch.epoch] = epoch, attempt == previous
        previous = attempt
    timed = [
        (epoch, epoch.samples / epoch.samples_per_second)
        for epoch, is_warm in latest.values()
        if is_warm and epoch.samples and epoch.samples_per_second
    ]
    total = sum(seconds for _, seconds in timed)
    known = [(e.exchange_share, seconds) for e, seconds in timed if e.exchange_share is not None]
    exchanging = sum(share * seconds for share, seconds in known)
    return Measurement(
        samples_per_second=sum(epoch.samples or 0 for epoch, _ in timed) / total if total else None,
        exchange_share=exchanging / sum(seconds for _, seconds in known) if known else None,
        losses=[latest[number][0].loss for number in sorted(latest)],
        micro_batch_size=micro_batch_size,
    )


def figures(run: Run, first: Run) -> dict[str, float | None]:
    speedup = run.speed / first.speed
    return {
        "samples_per_second": run.speed,
        "speedup": speedup,
        "efficiency": speedup * first.devices / run.devices,
        "exchange_share": run.measurement.exchange_share,
        "max_loss_gap": _gap(run, first),
    }


def recommendation(runs: Sequence[Run], dp_differs: bool, missing: Sequence[str] = ()) -> str:
    """`runs` has at least two. `missing` has the labels of the variants without figures."""
    sentences = [_on_speed(runs), *_doubts(runs), _on_losses(runs, dp_differs)]
    if missing:
        sentences.append(f"Left out, with no figures: {', '.join(missing)}.")
    return " ".join(sentences)


def _on_speed(runs: Sequence[Run]) -> str:
    first, top_speed = runs[0], max(run.speed for run in runs)
    if all(run.devices == 1 for run in runs):
        return (
            "Use single: every variant had 1 device, so there was nothing to gain. "
            "To see how it scales, compare on a worker, and under a quota, with more."
        )
    as_fast = [run for run in runs if run.speed * WORTH_MORE_DEVICES >= top_speed]
    best = min(as_fast, key=lambda run: (run.devices, -run.speed))
    rival = max(runs[1:], key=lambda run: run.speed) if best is first else first
    advice = f"Use {best.label}"
    wider = [run for run in runs if run.devices > best.devices]
    if best is not first or not wider:
        advice += f", at {best.speed / rival.speed:.2f}x the speed of {rival.label}"
    if not wider:
        return f"{advice}."
    gain = "slower" if all(run.speed < best.speed for run in wider) else "hardly faster"
    speeds = ", ".join(f"{run.label} ran at {run.speed / best.speed:.2f}x" for run in wider)
    advice += f": more devices were {gain} ({speeds} its speed)."
    if any(run.parallel["accelerator"] == "cpu" and run.parallel["nodes"] == 1 for run in wider):
        advice += " On a CPU worker one device already uses all the cores, so that is usual."
    return advice


def _doubts(runs: Sequence[Run]) -> list[str]:
    """A short job on a busy machine can seem to scale better than is possible."""
    narrow = min(runs, key=lambda run: (run.devices, -run.speed))
    limit = DOUBTFUL_EFFICIENCY * narrow.speed / narrow.devices
    if all(run.speed / run.devices <= limit for run in runs):
        return []
    return [
        "That is better than perfect scaling, so the timing is doubtful: "
        "compare again with more epochs or rows, on a quiet machine."
    ]


def _on_losses(runs: Sequence[Run], dp_differs: bool) -> str:
    first = runs[0]
    worst = max(runs[1:], key=lambda run: _gap(run, first))
    gap = _gap(worst, first)
    if gap <= SAME_LOSS:
        return f"The losses agree to within {gap:.0e}." if gap else "The losses are identical."
    differ = f"The loss of {worst.label} differs by up to {gap:.2g}"
    if worst.measurement.micro_batch_size != first.measurement.micro_batch_size:
        return f"{differ}; it ended with another micro_batch_size, as happens when memory runs out."
    splits = any(run.parallel["strategy"] == "dp" and run.devices > 1 for run in (first, worst))
    if splits and dp_differs:
        return (
            f"{differ}, which is expected with dropout or BatchNorm: "
            "dp splits each micro-batch between its devices."
        )
    return (
        f"{differ}. Sums round differently on more devices, and training magnifies that; "
        "with `deterministic`, ddp repeats one device exactly."
    )


def _gap(run: Run, first: Run) -> float:
    pairs = zip(run.measurement.losses, first.measurement.losses, strict=False)
    return max((abs(a - b) for a, b in pairs if a is not None and b is not None), default=0.0)
