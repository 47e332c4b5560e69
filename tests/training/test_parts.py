"""Splits, metrics and augmentation, held to definitions that are written out here."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from trainport.defaults import resolve
from trainport.metadata import ImageInputs
from trainport.spec import JobSpec
from trainport_worker.data.pixels import Augmentation, Normalizer, augment
from trainport_worker.data.split import split_rows
from trainport_worker.tasks.classification import classification_metrics

quickly = settings(derandomize=True, deadline=None, max_examples=50, database=None)


@quickly
@given(
    st.lists(st.integers(1, 60), min_size=2, max_size=6), st.floats(0.05, 0.5), st.integers(0, 99)
)
def test_a_split_gives_each_class_its_share_and_trains_on_all(counts, fraction, seed):
    labels = torch.repeat_interleave(torch.tensor(counts) + 1)
    dataset = {"name": "synthetic", "classes": len(counts), "validation": fraction}
    train, validation = split_rows(labels, resolve(JobSpec(dataset=dataset), drawn_seed=seed))
    assert sorted([*train.tolist(), *validation.tolist()]) == list(range(len(labels)))
    assert len(validation) == max(1, round(fraction * len(labels)))
    assert labels[train].unique().tolist() == list(range(len(counts)))
    shares = torch.tensor(counts) / sum(counts) * len(validation)
    assert (labels[validation].bincount(minlength=len(counts)) - shares).abs().max() <= 1.001


@quickly
@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 1)), max_size=30))
def test_auc_is_the_share_of_pairs_in_the_right_order(rows):
    rows = [*rows, (0, 0), (1, 1)]
    pairs = [(a, b) for (a, x), (b, y) in itertools.product(rows, rows) if (x, y) == (0, 1)]
    expected = sum((a < b) + (a == b) / 2 for a, b in pairs) / len(pairs)
    scores, targets = torch.tensor(rows).T
    metrics = classification_metrics(scores.float(), targets, classes=2)
    assert metrics["val_auc"] == pytest.approx(expected)


def test_f1_is_the_mean_over_the_classes_that_occur():
    metrics = classification_metrics(torch.tensor([0.0, 0, 1, 1]), torch.tensor([0, 1, 1, 2]), 5)
    assert metrics == pytest.approx({"val_accuracy": 0.5, "val_f1": (2 / 3 + 1 / 2 + 0) / 3})


@pytest.mark.parametrize("mirror", [False, True])
def test_augmentation_is_a_crop_of_the_padded_image(mirror):
    torch.manual_seed(0)
    image = torch.randint(256, (8, 8, 3), dtype=torch.uint8)
    padded = F.pad(image.permute(2, 0, 1), [1] * 4, mode="reflect").permute(1, 2, 0)
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    crops += [crop.flip(1) for crop in crops if mirror]
    made = augment(image.expand(300, -1, -1, -1), Augmentation(mirror=mirror))
    assert torch.equal(made.unique(dim=0), torch.stack(crops).unique(dim=0))


@pytest.mark.parametrize(("channels", "size"), [(3, 8), (1, 8), (1, 12)])
def test_pixels_are_resized_and_normalised_for_each_channel(channels, size):
    pixels = torch.arange(2 * 64 * channels).view(2, 8, 8, channels).to(torch.uint8)
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    inputs = ImageInputs(channels=3, size=size, crop_size=size, mean=mean, std=std)
    images = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, size, mode="bilinear")
    expected = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    torch.testing.assert_close(Normalizer(inputs, torch.device("cpu"))(pixels), expected)
