"""From printed lines, reports and event files to a curve by step."""

import math

import pytest
import tensorboardX
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

import trainport
from trainport.protocol import Progressed, Stepped, Warned
from trainport_worker.programs.scripts import steps
from trainport_worker.programs.scripts.epochs import Position
from trainport_worker.programs.scripts.logged import EventFiles
from trainport_worker.programs.scripts.printed import Count, LineReader, Reading


class Attempt:
    """With the service's part: points add up, and may void those before."""

    def __init__(self, earlier=None, patterns=None):
        saved = earlier.position.model_dump_json() if earlier else "{}"
        self.position = Position.model_validate_json(saved)
        self.points = earlier.curve() if earlier else {}
        self.epochs, self.warnings, self.progress, self.now = {}, [], None, 0.0
        self.reader = LineReader(patterns or {}, print)
        self.steps = steps.Steps(
            self.position.curve, lambda: self.position.progress, self.take, lambda: self.now
        )

    def take(self, report):
        match report:
            case Stepped(point=point, voids_after=last):
                if last is not None:
                    self.points = {s: values for s, values in self.points.items() if s <= last}
                told = point.model_dump(exclude={"step", "epoch", "metrics"}, exclude_none=True)
                self.points[point.step] = self.points.get(point.step, {}) | told | point.metrics
                self.epochs[point.step] = point.epoch
            case Progressed():
                self.progress = report.progress
            case Warned():
                self.warnings.append(report.warning.code)

    def prints(self, text, rank=0):
        for line in text.split("\n"):
            self.steps.take_line(rank, self.reader.read(line, rank))
        return self

    def reports(self, step, **values):
        self.steps.take_report(0, Reading(values=values, count=Count(step)))
        return self

    def watches(self, folder):
        warn = lambda code, message: self.warnings.append(message)  # noqa: E731
        self.files = EventFiles(folder, self.position.curve.tags, warn)
        return self

    def reads(self):
        for entry in self.files.read(search=True)[0]:
            self.steps.take(("logged", 0), entry)
        return self

    def curve(self, name=None):
        self.steps.send()
        points = dict(sorted(self.points.items()))
        return (
            {s: values[name] for s, values in points.items() if name in values} if name else points
        )


def bar(number, total=40, label="", postfix=""):
    return (
        f"{label}{100 * number // total:3}%|##   | {number}/{total} [00:01<00:02, 9it/s{postfix}]"
    )


def record(loss, epoch):
    return str({"loss": str(loss), "grad_norm": "2", "learning_rate": "1e-05", "epoch": str(epoch)})


@pytest.mark.parametrize(
    "form",
    [
        "iter {step}: loss {loss}, time 20.15ms, mfu 1.2%",
        "Step {step:,}/3000 | loss={loss}",
        "[step {step}] train/loss: {loss} (0.3 s/step, batch size 32)",
        '{{"global_step": {step}, "batch": 7, "loss": {loss}}}',
        " iteration {step:8}/    3000 | lm loss: {loss}",
        "Epoch {epoch}, step {step}: loss {loss}",
        "Epoch [{epoch}/3], Step [{within}/1000], Loss: {loss}",
        "| epoch {epoch:3} | {within:5}/ 1000 batches | ms/batch  5.20 | loss {loss} | ppl 9.1",
        "Train Epoch: {epoch} [{within}/1000 (50%)]\tLoss: {loss}",
        "Epoch: [{epoch}][{within:4}/1000]\tTime 0.3 (0.4)\tLoss {loss} (0.5)",
        "[{epoch}, {within:5}] loss: {loss}",
        "[{epoch}/3][{within}/1000] Loss: {loss}",
        "Epoch {epoch}\nloss: {loss}  [{within:5}/ 1000]",
        "Epoch {epoch}:  50%|#  | {within}/1000 [00:01<00:01, 4.2it/s, loss={loss}]",
    ],
)
def test_the_common_counters_give_the_step_in_the_whole_run(form):
    attempt, wanted = Attempt(), {step: 1000 / step for step in range(250, 3001, 250)}
    for step, loss in wanted.items():
        epoch = (step - 1) // 1000 + 1
        attempt.prints(form.format(step=step, loss=loss, epoch=epoch, within=(step - 1) % 1000 + 1))
    assert attempt.curve("loss") == wanted


def test_rows_are_counted_as_printed_and_a_test_joins_the_last_point():
    attempt = Attempt()
    for epoch in (1, 2):
        # The last batch is short, and the script multiplies its size by its index.
        for rows in (0, 64, 128, 24):
            attempt.prints(f"Train Epoch: {epoch} [{rows}/200 ({rows // 2}%)]\tLoss: {epoch}")
        attempt.prints(f"\nTest set: Average loss: 0.{epoch}, Accuracy: 90/100 (90%)\n")
    assert list(attempt.curve("loss")) == [0, 64, 128, 129, 200, 264, 328, 329]
    assert attempt.curve("test_loss") == {129: 0.1, 329: 0.2}
    assert (attempt.epochs[129], attempt.epochs[200], attempt.progress.steps) == (1, 2, None)


def test_validation_joins_its_step_whatever_it_counts_itself():
    attempt = Attempt().prints(
        "step 0: train loss 4.2, val loss 4.3\niter 0: loss 4.1\niter 10: loss 3\n"
        "Val step 30/40 loss: 9\nVal step 40/40 loss: 2.5\nstep 20: val loss 2\n"
        "Final val loss 1, test loss 1.5"
    )
    assert attempt.curve() == {
        0: {"loss": 4.2, "val_loss": 4.3},
        10: {"loss": 3, "val_loss": 2.5},
        20: {"val_loss": 2, "test_loss": 1.5},
    }


def test_a_bar_gives_its_last_drawing_of_a_step_and_each_validation_once():
    attempt = Attempt()
    for number, loss, val_loss in [(1, 9, 5), (1, 3, 5), (2, 2, 5), (3, 1, 4)]:
        attempt.prints(bar(number, postfix=f", loss={loss}, val_loss={val_loss}"))
    assert (attempt.curve("loss"), attempt.curve("val_loss")) == ({1: 3, 2: 2, 3: 1}, {1: 5, 3: 4})


@pytest.mark.parametrize("text", ["Epoch 1, Loss: 2\nEpoch 2, Loss: 1", "Final loss: 1", "step 3"])
def test_other_lines_make_no_point(text):
    assert Attempt().prints(text).curve() == {}


def test_the_trainers_step_is_that_of_the_bar_below_its_line():
    validation = str({"eval_loss": "1.5", "eval_runtime": "0.1", "epoch": "1"})
    lines = [
        bar(9, 9, "Map: "),
        bar(0),
        bar(7),
        record(3, "9.9e-05"),
        bar(10),
        record(2, 1),
        bar(20),
    ]
    lines += [validation, bar(3, 3) + "\x1b[A", bar(20)]
    attempt = Attempt().prints("\n".join(lines))
    assert attempt.curve() == {
        10: {"loss": 3, "grad_norm": 2, "lr": 1e-5},
        20: {"loss": 2, "grad_norm": 2, "lr": 1e-5, "val_loss": 1.5},
    }
    assert (attempt.epochs, attempt.progress.steps) == ({10: 1, 20: 1}, 40)


def test_lines_without_a_counter_are_numbered_also_over_a_resume():
    first = Attempt().prints("\n".join(record(n, n / 4) for n in range(1, 7)))
    first.curve()
    second = Attempt(first).prints(record(9, 5 / 4))
    assert second.curve("loss") == {1: 1, 2: 2, 3: 3, 4: 4, 5: 9}


@pytest.mark.parametrize("form", ["Epoch {0} batch {1}/20 loss {3}", "Epoch {0} step {2} loss {3}"])
@pytest.mark.parametrize("resumed_at", [1, 2, 3, 4])
def test_a_later_attempt_goes_on_from_wherever_the_script_does(form, resumed_at):
    def lines(epochs, loss):
        return "\n".join(
            form.format(e, n, 20 * (e - 1) + n, loss) for e in epochs for n in (10, 20)
        )

    first = Attempt().prints(lines([1, 2, 3], 1))
    first.curve()
    second = Attempt(first).prints("val loss 7").prints(lines([resumed_at], 2))
    redone = 20 * (resumed_at - 1)
    assert second.curve("loss") == {s: 1 + (s > redone) for s in range(10, redone + 21, 10)}


def test_a_pattern_can_name_the_step():
    attempt = Attempt(patterns={"step": r"seen (\d+)", "loss": r"nll=(\S+)"})
    assert attempt.prints("seen 5 batch 1 nll=2").curve() == {5: {"loss": 2}}


def test_reports_outrank_event_files_which_outrank_the_lowest_ranks_lines(tmp_path):
    attempt = Attempt().watches(tmp_path).prints("step 9 loss 9", rank=1)
    assert attempt.curve("loss") == {9: 9}
    assert attempt.prints("step 1 loss 8").prints("step 2 loss 9", rank=1).curve("loss") == {1: 8}
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("lr", 0.1, 2)
        writer.flush()
        assert attempt.reads().curve() == {1: {"loss": 8}}
        writer.add_scalar("loss", 7, 2)
    assert attempt.reads().prints("step 3 loss 8").curve() == {2: {"loss": 7, "lr": 0.1}}
    assert attempt.reports(0, reward=1).prints("step 4 loss 8").curve() == {0: {"reward": 1}}


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_tags_get_the_usual_names(tmp_path, writer_class):
    attempt = Attempt().watches(tmp_path)
    tags = [
        "epoch",
        "Loss/train",
        "train_loss_epoch",
        "eval/acc",
        "lr-Adam",
        "hp_metric",
        "F1 x",
    ]
    with writer_class(str(tmp_path / "runs" / "test_1")) as writer:
        for value, tag in enumerate(tags):
            writer.add_scalar(tag, value / 10, 5)
        writer.add_scalars("Loss", {"val": 0.7}, 5)
        writer.add_text("notes", "x" * 100_000, 5)
        writer.add_scalar("spike", math.inf, 5)
    wanted = {"loss": 0.1, "train_loss_epoch": 0.2, "val_accuracy": 0.3, "lr": 0.4, "f1_x": 0.6}
    assert attempt.reads().curve() == {5: wanted | {"val_loss": 0.7, "spike": None}}
    assert attempt.epochs == {5: 1}


def test_only_what_is_new_in_event_files_is_read_and_only_whole_records(tmp_path):
    with SummaryWriter(tmp_path / "old") as writer:
        for step in (1, 2, 3):
            writer.add_scalar("loss", step, step, new_style=step == 3)
    (old,) = (tmp_path / "old").iterdir()
    attempt = Attempt().watches(tmp_path)
    assert attempt.reads().curve() == {}
    growing = tmp_path / "events.out.tfevents.1"
    growing.write_bytes(old.read_bytes()[:-3])
    assert attempt.reads().curve("loss") == {1: 1, 2: 2}
    growing.write_bytes(old.read_bytes())
    (tmp_path / "tfevents.damaged").write_bytes(b"\x02" + bytes(11) + b"\xff" * 6)
    assert attempt.reads().reads().curve("loss") == {1: 1, 2: 2, 3: 3}
    assert ["tfevents.damaged" in warning for warning in attempt.warnings] == [True]


def test_a_worker_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr("trainport.extras.find_spec", lambda _: None)
    attempt = Attempt().watches(tmp_path)
    (tmp_path / "events.out.tfevents.1").write_bytes(bytes(20))
    (warning,) = attempt.reads().reads().warnings
    assert "pip install 'tensorboard>=" in warning


def test_a_flood_is_averaged_and_keeps_its_validations_and_its_end(monkeypatch):
    monkeypatch.setattr(steps, "BURST_POINTS", 10)
    attempt = Attempt()
    for step in range(1, 1001):
        attempt.reports(step, loss=step, **({"val_loss": 1} if step == 500 else {}))
    assert attempt.curve("loss") == {s: s for s in range(1, 11)} | {500: 255.5, 1000: 750.5}
    assert attempt.curve("val_loss") == {500: 1}
    attempt.now += 2
    for step in range(1001, 1100):
        attempt.reports(step, loss=1)
    assert len(attempt.curve()) <= 12 + 2 * steps.POINTS_A_SECOND


def test_names_past_the_limit_are_left_out_with_a_warning():
    attempt = Attempt().reports(1, **{f"m{n}": n for n in range(150)}, loss=1)
    assert (len(attempt.curve()[1]), attempt.warnings) == (101, ["too_many_metrics"])


WORDS = ["epoch", "loss", "val", "step", "{'", "1e999", "0", "7", "9" * 15, "%|| ", *" :/[],.e-٣²"]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=25).map("".join), max_size=5))
def test_no_output_makes_a_point_that_is_not_valid(lines):
    curve = Attempt().prints("step 1 loss 1").prints("\n".join(lines)).curve()
    assert curve
    assert all(0 <= step <= 10**15 for step in curve)


@pytest.mark.parametrize("place", [{}, {"step": -1}, {"step": 0.5}, {"step": "last"}])
def test_a_report_needs_a_whole_step_or_an_epoch(place):
    with pytest.raises(ValueError, match="step"):
        trainport.report(loss=1, **place)
