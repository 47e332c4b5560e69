"""Which numbered folders count as whole, judged by their files' names and times."""

from types import SimpleNamespace

import pytest

from trainport_worker.programs.scripts.saves import unfinished_folders

NOW = 1000


@pytest.mark.parametrize(
    ("ages", "unfinished"),
    [
        ({"o/checkpoint-5/trainer_state.json": 0}, ""),
        ({"o/checkpoint-5/training_args.bin": 900}, "o/checkpoint-5/"),
        ({"checkpoint-5/trainer_state.json": 99, "checkpoint-10/a": 90}, "checkpoint-10/"),
        ({"checkpoint-5/config.json": 30}, "checkpoint-5/"),
        ({"checkpoint-5/config.json": 90}, ""),
        ({"checkpoint-5/global_step5/a": 0}, "checkpoint-5/"),
        ({"step_1/a": 9, "step_1/b": 9, "step_2/a": 5}, "step_2/"),
        ({"step_1/a": 9, "step_2/a": 5, "step_2/b": 5}, ""),
        ({"epoch=3/a": 5, "epoch=3/train.log": 0}, ""),
        ({"lr_step_size_3/a": 0, "model-5.pt": 0}, ""),
    ],
)
def test_a_folder_that_is_still_being_filled_is_told(ages, unfinished):
    files = {name: SimpleNamespace(st_mtime_ns=(NOW - age) * 10**9) for name, age in ages.items()}
    assert unfinished_folders(files, [], NOW * 10**9) == set(unfinished.split())
