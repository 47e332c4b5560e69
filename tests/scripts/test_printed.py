"""From printed lines to epochs."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainport
from trainport_worker.programs.scripts.epochs import SETTLE_SECONDS, Epochs, Position
from trainport_worker.programs.scripts.printed import LineReader, Reading
from trainport_worker.programs.scripts.rank import _Lines

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


class Listener:
    def __init__(self, patterns=None, position=None):
        self.sent, self.warnings, self.now = [], [], 0.0
        self.reader = LineReader(patterns or {}, lambda code, _: self.warnings.append(code))
        self.epochs = Epochs(position or Position(), self.sent.append, lambda: self.now)

    def hear(self, *lines, rank=0):
        for line in lines:
            self.epochs.take(rank, self.reader.read(line, rank))
        return self

    def wait(self):
        self.now += SETTLE_SECONDS
        self.epochs.send_if_settled()

    def result(self):
        self.epochs.send()
        found = {}
        for epoch in (report.epoch for report in self.sent):
            values = epoch.model_dump(include={"loss", "val_loss", "lr"}) | epoch.metrics
            found[epoch.epoch] = {name: v for name, v in values.items() if v is not None}
        return found


LOSS = {"loss": 0.41}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("Epoch 3, Loss: 0.41", LOSS),
        ("Epoch 3 loss 0.41.", LOSS),
        ("epoch=3 train/loss=4.1e-1", LOSS),
        ("Rank 0, Epoch [3/10], Step [100/600], Loss: 0.4100", LOSS),
        ("Epoch 3 of 10: average loss is .41", LOSS),
        ("Epoch: 3 Loss: tensor(0.41, grad_fn=<MseLossBackward0>)", LOSS),
        ("Epoch: [3][ 10/500]\tTime 0.3 (0.4)\tLoss 0.41 (0.50)", LOSS),
        ("[3,  2000] loss: 0.410", LOSS),
        ("\x1b[32mEPOCH 3\x1b[0m | \x1b[1mloss\x1b[0m: 0.41", LOSS),
        ("Epoch 3:  50%|█████     | 5/10 [00:01<00:01, 4.2it/s, loss=0.41]", LOSS),
        ('{"epoch": 3, "loss": 0.41}', LOSS),
        ("{'loss': 0.41, 'learning_rate': 5e-05, 'epoch': 2.5}", LOSS | {"lr": 5e-5}),
        ("Epoch 3, Loss: 0.41, best loss: 0.2, best_val_loss: 0.3", LOSS),
        ("Epoch 3, Loss: 0.41\nBest epoch 1, loss 0.2\nEpochs: 10", LOSS),
        ("Epoch 3, Loss: 0.41\nEpoch 3, Step 9, Loss: 0.9", LOSS),
        ("Epoch 3, Loss: 0.41\nFinal loss: 0.3, test acc: 0.9", LOSS | {"test_accuracy": 0.9}),
        ("Epoch 3, Step 9, Loss: 0.41\nFinal loss: 7.0", LOSS),
        ("Epoch 3, Loss: 0.41\nFinal results:\nloss: 7.0", LOSS),
        ("Epoch 3\nloss: 2.3\nOverall loss: 0.41", LOSS),
        ("Epoch 3, Loss: nan", {}),
        ("Epoch 3, Loss: 1,234.5", {"loss": 1234.5}),
        ("Epoch 3 d_loss: 0.5 g_loss: 2", {"d_loss": 0.5, "g_loss": 2}),
        (
            "Epoch [3/10] train_loss=0.41 val_loss=0.5 val_acc=91%",
            LOSS | {"val_loss": 0.5, "val_accuracy": 0.91},
        ),
        (
            "Epoch 3/10\n-----\ntrain Loss: 0.41 Acc: 0.8\nval Loss: 0.5 Acc: 0.9",
            LOSS | {"accuracy": 0.8, "val_loss": 0.5, "val_accuracy": 0.9},
        ),
        ("Epoch 3 | Validation Loss: 0.5 | Training Loss: 0.41", LOSS | {"val_loss": 0.5}),
        (
            "Epoch 3\nloss: 0.41  [ 64/600]\nTest Error: \n Accuracy: 45%, Avg loss: 2.5",
            LOSS | {"test_accuracy": 0.45, "test_loss": 2.5},
        ),
        ("Epoch 3 | Val Loss: 0.5 | Loss: 0.41", LOSS | {"val_loss": 0.5}),
        ("Epoch 3 val_acc 0.5 loss 0.41", LOSS | {"val_accuracy": 0.5}),
        ("Epoch 3 Loss/train 0.41 Loss/val 0.5", LOSS | {"val_loss": 0.5}),
        (
            "Train Epoch: 3 [640/60000 (1%)]\tLoss: 0.41\n"
            "Test set: Average loss: 0.04, Accuracy: 9800/10000 (98%)",
            LOSS | {"test_loss": 0.04, "test_accuracy": 0.98},
        ),
    ],
)
def test_the_common_ways_of_printing_are_understood(text, values):
    assert Listener().hear(*text.split("\n")).result() == {3: values}


@pytest.mark.parametrize(
    "line",
    [
        "loss: 0.4",
        "Epochs: 3, loss: mse",
        "num_epoch=3 loss=1",
        "Epoch 3 lr 0.1",
        "saved epoch_3.pt",
    ],
)
def test_other_lines_make_no_epoch(line):
    assert Listener().hear(line).result() == {}


def test_the_first_and_last_lines_of_hugging_faces_trainer_change_no_epoch():
    listener = Listener().hear(
        "{'loss': 2.0, 'learning_rate': 0.1, 'epoch': 0.0}",
        "{'loss': 0.41, 'learning_rate': 0.1, 'epoch': 1.0}",
        "{'train_runtime': 3.0, 'train_loss': 1.2, 'epoch': 1.0}",
    )
    assert listener.result() == {1: LOSS | {"lr": 0.1}}


FORMS = [
    "Epoch {epoch}, Loss: {loss}",
    "[rank {rank}] epoch {epoch}/50 - train_loss={loss} - 12s",
    "{{'loss': {loss}, 'epoch': {epoch}.0}}",
    "Epoch [{epoch}/50]\nTraining loss: {loss}",
    "Epoch {epoch}:  10%|#  | 1/10 [00:01, loss=9.9]\nEpoch {epoch}: 100%|###| 10/10 [loss={loss}]",
]


@seeded
@given(
    losses=st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=6),
    form=st.sampled_from(FORMS),
    style=st.sampled_from(["", ".4f", ".3e", "8.2f", "g"]),
    first=st.sampled_from([0, 1]),
    ranks=st.integers(1, 3),
    noise=st.text(st.characters(exclude_categories=["Nd"]), max_size=30),
    random=st.randoms(use_true_random=False),
)
def test_rank_0s_losses_arrive_however_the_ranks_lines_are_mixed(
    losses, form, style, first, ranks, noise, random
):
    def lines_of(rank):
        for epoch, loss in enumerate(losses, first):
            text = form.format(epoch=epoch, rank=rank, loss=format(loss + rank, style))
            yield from [*text.split("\n"), noise]

    unread, listener = {rank: list(lines_of(rank)) for rank in range(ranks)}, Listener()
    while waiting := [rank for rank, lines in unread.items() if lines]:
        rank = random.choice(waiting)
        listener.hear(unread[rank].pop(0), rank=rank)
        if random.random() < 0.2:
            listener.wait()
    printed = [{"loss": float(format(loss, style))} for loss in losses]
    assert listener.result() == dict(enumerate(printed, 1))


WORDS = ["epoch", "loss", "acc", "val", "lr", "nan", "1e999", "0", "9" * 30, *" :=/[]%.-_\x1b\0٣"]


@seeded
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=25).map("".join) | st.text(), max_size=5))
def test_no_output_makes_an_epoch_that_is_not_valid(lines):
    found = Listener({"own": r"=(\S*)"}).hear("Epoch 1 loss 1", *lines).result()
    assert found
    assert all(1 <= number <= 1_000_001 for number in found)
    assert all(math.isfinite(value) for values in found.values() for value in values.values())


def test_an_epoch_is_sent_once_it_has_settled_but_not_for_a_step():
    listener = Listener().hear("Epoch 1, Step 5, Loss: 0.9")
    listener.wait()
    assert listener.sent == []
    listener.hear("Epoch 1/4, Loss: 0.5").wait()
    listener.wait()
    assert [(r.epoch.loss, r.progress.epochs) for r in listener.sent] == [(0.5, 4)]


def test_a_later_attempt_goes_on_counting_as_the_first_did():
    first = Listener().hear("Epoch 0, Loss: 3", "Epoch 1, Loss: 2")
    assert list(first.result()) == [1, 2]
    assert list(Listener(position=first.epochs.position).hear("Epoch 2, Loss: 1").result()) == [3]


def test_reports_outrank_printed_lines():
    listener = Listener().hear("Epoch 1, Loss: 9")
    listener.epochs.take(1, Reading(1, None, {"loss": 1.0}), is_printed=False)
    assert listener.hear("Epoch 2, Loss: 8").result() == {1: {"loss": 1}}


def test_a_pattern_replaces_the_default_for_its_name_alone():
    patterns = {"epoch": r"round (\d+)", "loss": r"nll=(\S+)", "bleu": r"BLEU (\S+)"}
    listener = Listener(patterns).hear("round 2 epoch 7 loss=9 nll=0.5 val_loss=1", "BLEU 31.5")
    assert listener.hear("BLEU high").result() == {2: {"loss": 0.5, "val_loss": 1, "bleu": 31.5}}


def test_a_pattern_that_would_never_end_is_dropped():
    listener = Listener({"bad": r"((?:a+)+)b"}).hear("a" * 80, "a" * 80, "Epoch 1, Loss: 2")
    assert (listener.warnings, listener.result()) == (["slow_pattern"], {1: {"loss": 2}})


def test_outside_trainport_a_report_is_only_checked(capfd):
    trainport.report(epoch=1, loss=0.5, val_loss=None)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ValueError, match="loss must be one number"):
        trainport.report(epoch=1, loss=[1, 2])


@pytest.mark.parametrize(("room", "ending"), [(7, "Loss: 1.5e-05"), (3, "Loss: ")])
def test_a_long_line_is_not_cut_within_a_number(room, ending):
    lines = []
    splitter = _Lines(lines.append, longest=len("Epoch 1, Loss: ") + room)
    for chunk in (b"Epoch 1, Loss: 1.5e-05", b"\n"):
        splitter.feed(chunk)
    assert lines == [f"Epoch 1, {ending}"]
