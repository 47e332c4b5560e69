"""Runs the benchmarks. Ratios come from interleaved trials of one run: use a quiet machine."""

import argparse
import importlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import accuracy, language, upload
from benchmarks.harness import Bench, CannotRun, WrongResult
from benchmarks.machine import describe_machine
from benchmarks.works import WORKS

GROUPS = {
    "training": [
        "first_loss",
        "throughput",
        "compiling",
        "loader",
        "accuracy",
        "halving",
        "language",
    ],
    "applications": ["report", "ranking", "fast_recipe", "frozen", "record"],
    "big": ["sharding", "resharding", "memory"],
    "service": ["tiny_jobs", "load", "streams", "scale", "idle", "shape_error", "serving"],
    "others": ["checkpoints", "recovery", "preemption", "scheduling", "upload", "transfers"],
    "scripts": ["small_files"],
}
BENCHMARKS = [name for names in GROUPS.values() for name in names]
COMPARING = ("first_loss", "tiny_jobs", "streams", "serving")
"""Those that can have another checkout as one of their sides."""


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text).absolute()


def checkout(text: str) -> Path:
    if not (Path(text) / "trainport" / "__main__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of Trainport")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"groups or members: {choices} (default: all)")
    add("--trials", type=count, help="trials of each side (default: its own)")
    add("--quick", action="store_true", help="one small trial, whose figures mean nothing")
    add(
        "--against",
        type=checkout,
        help=f"another checkout, for {', '.join(COMPARING)}; alone: compare the speed of training",
    )
    add(
        "--generated", action="store_true", help="generate the images, or the chats and their model"
    )
    add(
        "--datasets-dir",
        type=existing,
        help="a torchvision root with Fashion-MNIST (default: unpack Debian's package)",
    )
    add(
        "--cifar10",
        type=existing,
        help="a zip of CIFAR-10 images in class folders (default: CIFAR-10 in --datasets-dir)",
    )
    add("--work", choices=WORKS, action="append", help="`throughput`, `compiling`: only this")
    add("--ranks", type=int, choices=(1, 2), action="append", help="`throughput`: only so many")
    add("--seconds", type=count, default=30, help="`throughput`: how long our job is to train")
    add(
        "--megabytes",
        type=count,
        action="append",
        help=f"a size for `upload` or `transfers`; may be repeated (default: {upload.MEGABYTES})",
    )
    files = ", ".join(
        sorted({f for case in accuracy.CASES.values() for f in (case.file, case.test_file) if f})
    )
    add("--data", type=existing, help=f"a folder with {files}, and the E2E files of `language`")
    add(
        "--case",
        choices=accuracy.CASES,
        action="append",
        help=f"`accuracy`: only this; may be repeated (default: {', '.join(accuracy.LIGHT)})",
    )
    add("--tuning", choices=language.CASES, action="append", help="`language`: only this")
    add("--rows", type=count, help="`language`, `frozen`: only so many rows")
    add("--layout", choices=language.LAYOUTS["sft"], help="`language`: TRL's layout of batches")
    options = parser.parse_args()
    for name in set(options.names) - {*BENCHMARKS, *GROUPS}:
        parser.error(f"there is no benchmark {name!r}; choose from {choices}")
    if options.against:
        if not set(options.names) <= set(COMPARING):
            parser.error(f"with --against, name no benchmark but {', '.join(COMPARING)}")
        options.names = options.names or ["side_by_side"]
    return options


def main() -> int:
    options = parse_arguments()
    print(describe_machine())
    code = 0
    for name in [name for given in options.names or GROUPS for name in GROUPS.get(given, [given])]:
        module = importlib.import_module(f"benchmarks.{name}")
        trials, began = options.trials or (1 if options.quick else module.TRIALS), time.monotonic()
        print(f"\n== {name}: median (least to most) of {trials}\n{module.__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="trainport-bench-") as folder:
            bench = Bench(
                Path(folder),
                trials,
                options.datasets_dir,
                options.megabytes or ([1] if options.quick else None),
                quick=options.quick,
                cifar10=options.cifar10,
                works=options.work,
                ranks=options.ranks,
                seconds=options.seconds,
                data=options.data,
                cases=options.case,
                generated=options.generated,
                against=options.against,
                tunings=options.tuning,
                rows=options.rows,
                layout=options.layout,
            )
            try:
                module.run(bench)
            except CannotRun as error:
                print(f"{name} cannot run: {error}", file=sys.stderr)
                code = 1
            except WrongResult as error:
                print(f"{name} has failed: {error}", file=sys.stderr)
                code = 1
        print(f"  ({name} took {time.monotonic() - began:.0f} s)", flush=True)
    return code


if __name__ == "__main__":
    sys.exit(main())
