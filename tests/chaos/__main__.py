"""Runs deterministic jobs through seeded faults, and compares each with a calm run."""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.storm import run
from tests.support.seaweed import HOW_TO_INSTALL, find_program


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--seed", type=int, default=0, help="fixes the jobs and the faults' order")
    parser.add_argument("--jobs", type=count, default=30, help="run at least this many jobs")
    parser.add_argument("--faults", type=count, default=200, help="land at least this many faults")
    parser.add_argument(
        "--s3", action="store_true", help="store files in SeaweedFS, and harm it too"
    )
    options = parser.parse_args()
    if options.s3 and find_program() is None:
        parser.error(HOW_TO_INSTALL)
    logging.getLogger("trainport.client").setLevel(logging.ERROR)
    folder, began = Path(tempfile.mkdtemp(prefix="trainport-chaos-")), time.monotonic()
    print(f"Seed {options.seed}. The logs are in {folder}, which is kept if the run fails.")

    def show(number, name):
        print(f"{time.monotonic() - began:6.1f} s {number:5}  {name}", flush=True)

    outcome = run(folder, **vars(options), on_fault=show)
    tallies = {"faults hit": outcome.faults, "attempts ended": outcome.attempts}
    for title, counts in tallies.items():
        print(f"\n{counts.total()} {title}:")
        for name, times in counts.most_common():
            print(f"{times:6}  {name}")
    print(f"\n{outcome.jobs} jobs, {outcome.epochs} epochs, {time.monotonic() - began:.0f} s")
    for kind in outcome.left_out:
        print(f"{kind.__name__} was left out, as this account may not mount a tmpfs.")
    if outcome.problems:
        print(f"FAILED. The logs and the database are in {folder}.", *outcome.problems, sep="\n")
        return 1
    print(
        "PASSED: every job succeeded once, with its calm run's epochs and weights and a whole "
        "event log. No process or file is left."
    )
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
