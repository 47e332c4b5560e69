"""How comparisons and sweeps are put into words."""

import json
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from trainport.cli.output import out, print_table, say
from trainport.cli.views import STATUS_STYLES, ago, number, with_reason
from trainport.groups import Comparison, Member, Sweep, SweepSummary, Trial, Variant

MEMBER_STYLES = STATUS_STYLES | {"waiting": "dim", "halved": "dim"}
FAILURES_SHOWN = 5


def print_group(group: Comparison | Sweep) -> None:
    headline = with_reason(f"{group.id} {group.status}", group.status_reason)
    say(out, headline, STATUS_STYLES[group.status])
    if isinstance(group, Comparison):
        _print_comparison(group)
    else:
        _print_sweep(group)


def print_comparisons(comparisons: list[Comparison]) -> None:
    rows = [
        (
            each.id,
            _status(each.status),
            f"{sum(result.status == 'succeeded' for result in each.results)}/{len(each.results)}",
            ago(each.created_at),
            each.name or ", ".join(result.label for result in each.results),
        )
        for each in comparisons
    ]
    print_table(["ID", "STATUS", "VARIANTS", "CREATED", "NAME"], rows, wrap=["NAME"])


def print_sweeps(sweeps: list[SweepSummary]) -> None:
    rows = [
        (
            each.id,
            _status(each.status),
            f"{each.trials_ended}/{each.trial_count}",
            f"{each.ranked_by} {number(each.best.value)}" if each.best else "-",
            ago(each.created_at),
            each.name or ", ".join(each.parameters),
        )
        for each in sweeps
    ]
    print_table(["ID", "STATUS", "TRIALS", "BEST", "CREATED", "NAME"], rows, wrap=["NAME"])


def news(group: Comparison | Sweep) -> list[tuple[str, str]]:
    """A line, with its style, for each variant that has begun and each trial that is at rest."""
    if isinstance(group, Comparison):
        return [
            (f"{result.label}: {_progress_of(result)}", MEMBER_STYLES[result.status])
            for result in group.results
            if result.status not in ("waiting", "queued")
        ]
    return [
        (_news_of(trial, group), MEMBER_STYLES[trial.status])
        for trial in group.trials
        if trial.status in ("succeeded", "failed", "paused")
        or (trial.status == "waiting" and trial.epochs)
    ]


def _progress_of(result: Variant) -> str:
    speed = result.samples_per_second
    return f"{speed:,.0f} samples/s" if speed else with_reason(result.status, result.status_reason)


def _news_of(trial: Trial, sweep: Sweep) -> str:
    line = f"trial {trial.number} ({_setting(trial)}), epoch {trial.epochs}: "
    if trial.status in ("failed", "paused"):
        return line + with_reason(trial.status, trial.status_reason)
    return line + f"{sweep.ranked_by} {number(trial.value)}"


def _print_comparison(comparison: Comparison) -> None:
    rows = [
        (
            result.label,
            _figure(result.samples_per_second, "{:,.0f}") or _status(result.status),
            _figure(result.speedup, "{:.2f}x") or "-",
            _figure(result.efficiency, "{:.0%}") or "-",
            _figure(result.exchange_share, "{:.0%}") or "-",
            _figure(result.max_loss_gap, "{:.2g}") or "-",
        )
        for result in comparison.results
    ]
    headers = ["VARIANT", "SAMPLES/S", "SPEED-UP", "EFFICIENCY", "EXCHANGE", "LOSS GAP"]
    print_table(headers, rows, wrap=["VARIANT"])
    _print_failures((result.label, result) for result in comparison.results)
    if comparison.recommendation:
        say(out, comparison.recommendation, "bold")


def _print_sweep(sweep: Sweep) -> None:
    sign = -1 if sweep.goal == "maximize" else 1
    ranked = sorted(
        sweep.trials,
        key=lambda t: (t.status != "succeeded", t.value is None, sign * (t.value or 0)),
    )
    rows: list[tuple[str | Text, ...]] = [
        (
            str(trial.number),
            _status(trial.status),
            str(trial.epochs),
            number(trial.value),
            *(_value(trial.parameters[path]) for path in sweep.parameters),
        )
        for trial in ranked
    ]
    headers = ["TRIAL", "STATUS", "EPOCHS", sweep.ranked_by, *sweep.parameters]
    print_table(headers, rows, wrap=list(sweep.parameters))
    _print_failures((f"Trial {trial.number}", trial) for trial in sweep.trials)
    share = sweep.epochs_trained / sweep.epochs_in_full
    say(out, f"Trained {sweep.epochs_trained:,} of {sweep.epochs_in_full:,} epochs ({share:.0%}).")
    if best := sweep.best:
        title = "Best" if sweep.status == "succeeded" else "Best so far"
        score = f"{sweep.ranked_by} {number(best.value)}"
        say(
            out,
            f"{title}: trial {best.number} ({_job(best)}), {score}, with {_setting(best)}",
            "bold",
        )


def _print_failures(members: Iterable[tuple[str, Member]]) -> None:
    failed = [(name, member) for name, member in members if member.status == "failed"]
    for name, member in failed[:FAILURES_SHOWN]:
        say(out, with_reason(f"{name} ({_job(member)}) failed", member.status_reason), "red")
    if more := failed[FAILURES_SHOWN:]:
        say(out, f"{len(more)} more failed. --json has every cause.", "red")


def _job(member: Member) -> str:
    return member.job_id or "its job is deleted"


def _status(status: str) -> Text:
    return Text(status, MEMBER_STYLES[status])


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _setting(trial: Trial) -> str:
    return ", ".join(f"{path} = {_value(value)}" for path, value in trial.parameters.items())


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.8g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
