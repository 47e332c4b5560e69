"""Runs the tests and benchmarks that need a GPU within a budget of time, and writes a report.

It needs no network, no datasets and no installed Trainport. The report is written as the checks
run, so a run that is cut off leaves all that it had found.
"""

# This file imports only the standard library, so that it can report what a machine lacks.

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUDGET_SECONDS = 540
STOP_SECONDS = 5


@dataclass(frozen=True)
class Check:
    name: str
    arguments: str
    """Python's."""
    share: int
    """Of the time that is left, against those of the checks after it."""
    gpus: int = 1


TEST = "-m pytest -m gpu -v -rs --tb=short --durations=5 -p no:cacheprovider"
BENCH = "-m benchmarks --generated"
TRAIN = f"{BENCH} throughput --trials 2 --seconds 3"
CHECKS = [
    Check("tests", f"{TEST} tests/gpu", share=26),
    Check("resnet18", f"{TRAIN} --ranks 1 --work resnet18", share=9),
    Check("loader", f"{BENCH} loader --trials 3", share=6),
    Check("small_models", f"{TRAIN} --ranks 1 --work small_cnn_auto --work mlp", share=10),
    Check("language", f"{BENCH} language --tuning sft --tuning dpo --layout grouped", share=12),
    Check("serving", f"{BENCH} serving --trials 2", share=9),
    Check("memory", f"{BENCH} memory", share=12),
    Check("first_loss", f"{BENCH} first_loss --trials 2", share=3),
    Check("compiling", f"{BENCH} compiling --work small_cnn", share=8),
    Check("record", f"{BENCH} record", share=9),
    Check("fsdp", f"{BENCH} sharding --trials 1", share=8, gpus=2),
    Check("ddp", f"{TRAIN} --ranks 2 --work small_cnn", share=6, gpus=2),
]


class Report:
    def __init__(self, path, environment, budget):
        self.path, self.environment = path, environment
        self.deadline = time.monotonic() + budget
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def write(self, text):
        with self.path.open("a") as file:
            print(text, file=file)

    def run(self, title, command, share=1.0):
        """Gives the command that share of the time that is left, and returns how it went."""
        began = time.monotonic()
        seconds = (self.deadline - began) * share - STOP_SECONDS
        if seconds <= 0:
            return "NOT RUN: no time was left"
        print(f"{title}: at most {seconds:.0f} s", flush=True)
        self.write(f"\n## {title}\n\n```text\n$ {shlex.join(map(str, command))}")
        with self.path.open("ab") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "CUT OFF"
        finally:
            _end_group(process)
            self.write("```")
        outcome += f" after {time.monotonic() - began:.0f} s"
        self.write(f"\n{outcome}")
        return outcome

    def run_checks(self, checks, extra_arguments=""):
        """The outcome of each. Time that one leaves goes to those after it."""
        outcomes = {}
        for index, check in enumerate(checks):
            arguments = check.arguments + extra_arguments * check.arguments.startswith(BENCH)
            share = check.share / sum(later.share for later in checks[index:])
            command = [sys.executable, *shlex.split(arguments)]
            outcomes[check.name] = self.run(check.name, command, share)
        return outcomes


def _end_group(process):
    """First as Ctrl-C would, so that pytest says what it has found and workers end their ranks."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.report", description=__doc__)
    names = [check.name for check in CHECKS]
    add = parser.add_argument
    add("--only", choices=names, action="append", help="this check; may be repeated")
    add("--output", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--budget", type=int, default=BUDGET_SECONDS, help="seconds (default: %(default)s)")
    add("--rehearse", action="store_true", help="on CPU slots and at tiny sizes")
    add("--datasets-dir", type=Path, help="a torchvision root with CIFAR-10, for `record`")
    add("--wheels", type=Path, help="a folder from `make gpu-wheels`, for packages that are absent")
    return parser.parse_args()


def environment_for(packages, rehearse):
    folders = [ROOT, ROOT / "service", ROOT / "worker", packages, os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    rehearsal = {"GPU_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {}
    return os.environ | variables | rehearsal


def examine_machine(report, wheels, packages):
    """Describes it in the report. Returns its number of GPUs, or None if Trainport cannot run."""
    if wheels:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        files = sorted(wheels.absolute().glob("*.whl"))
        report.run("packages", [*install, "--no-compile", "--target", packages, *files], 0.2)
    if shutil.which("nvidia-smi"):
        report.run("cards", ["nvidia-smi"], 0.1)
    count = packages / "gpu-count"
    report.run("machine", [sys.executable, "-m", "tests.gpu.machine", count], 0.3)
    return int(count.read_text()) if count.exists() else None


def main():
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    checks = [check for check in CHECKS if check.name in (options.only or [check.name])]
    with tempfile.TemporaryDirectory(prefix="trainport-gpu-") as folder:
        report = Report(options.output, environment_for(folder, options.rehearse), options.budget)
        report.write(f"# GPU report, {time.strftime('%Y-%m-%d %H:%M %Z')}")
        if options.rehearse:
            report.write("\n**A rehearsal on CPU slots. It says nothing about any GPU.**")
        gpus = examine_machine(report, options.wheels, Path(folder))
        if gpus is None:
            outcomes = {"machine": "FAILED: for a package that is absent, see `make gpu-wheels`"}
        elif not gpus and not options.rehearse:
            outcomes = {"machine": "FAILED: torch sees no GPU. Add --rehearse to use CPU slots"}
        else:
            fitting = [check for check in checks if options.rehearse or check.gpus <= gpus]
            outcomes = {check.name: f"left out: it needs {check.gpus} GPUs" for check in checks}
            more = " --quick --trials 1" * options.rehearse
            if options.datasets_dir:
                more += f" --datasets-dir {shlex.quote(str(options.datasets_dir.absolute()))}"
            outcomes |= report.run_checks(fitting, more)
    findings = [
        line.strip()
        for line in options.output.read_text(errors="replace").splitlines()
        if "left out:" in line
    ]
    missed = options.output.read_bytes().count(b": MISSED")
    lines = [f"{name}: {outcome}" for name, outcome in outcomes.items()]
    lines += [*dict.fromkeys(findings), f"targets of speed that were missed: {missed}"]
    summary = "\n".join(f"- {line}" for line in lines)
    report.write(f"\n## Summary\n\n{summary}")
    print(f"\n{summary}\n\nThe report is in {options.output}.")
    return int(not all(each.startswith(("passed", "left out")) for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
