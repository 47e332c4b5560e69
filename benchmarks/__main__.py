"""Runs the benchmarks. Ratios come from interleaved trials of one run: use a quiet machine."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, first_loss, recovery, throughput, upload
from benchmarks.harness import Bench, CannotRun
from benchmarks.machine import describe_machine

BENCHMARKS = {
    module.__name__.rpartition(".")[2]: module
    for module in (first_loss, throughput, checkpoints, recovery, upload)
}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)"
    )
    parser.add_argument("--trials", type=count, help="trials of each side (default: its own)")
    parser.add_argument(
        "--datasets-dir",
        type=Path,
        help="a torchvision root with Fashion-MNIST (default: unpack Debian's package)",
    )
    parser.add_argument(
        "--megabytes",
        type=count,
        action="append",
        help=f"a size for `upload`; may be repeated (default: {upload.MEGABYTES})",
    )
    options = parser.parse_args()
    for name in set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    return options


def main() -> int:
    options = parse_arguments()
    print(describe_machine())
    code = 0
    for name in options.names or BENCHMARKS:
        module = BENCHMARKS[name]
        trials = options.trials or module.TRIALS
        print(f"\n== {name}: median (least to most) of {trials}\n{module.__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="trainport-bench-") as folder:
            try:
                module.run(Bench(Path(folder), trials, options.datasets_dir, options.megabytes))
            except CannotRun as error:
                print(f"{name} cannot run: {error}", file=sys.stderr)
                code = 1
    return code


if __name__ == "__main__":
    sys.exit(main())
