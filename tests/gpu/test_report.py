"""The GPU report's own promises, which need no GPU."""

import os
import re
import subprocess
import sys

import psutil

from tests.gpu.report import ROOT, Check, Report
from tests.support.cluster import is_alive, wait_until

HANG = """-uc '
import subprocess, time
print("child", subprocess.Popen(["sleep", "600"]).pid)
time.sleep(600)'"""


def test_a_check_that_hangs_is_ended_with_its_children_and_the_others_run(tmp_path):
    report = Report(tmp_path / "report.md", os.environ, budget=700)
    outcomes = report.run_checks(
        [
            Check("hangs", HANG, share=1),
            Check("fails", "-c 'raise SystemExit(6 * 7)'", share=49),
            Check("passes", "-c 'print(6 * 7)'", share=50),
        ]
    )
    assert [each.partition(" after")[0] for each in outcomes.values()] == [
        "CUT OFF",
        "FAILED",
        "passed",
    ]
    text = report.path.read_text()
    assert "\n42\n" in text
    child = int(re.search(r"^child (\d+)", text, re.MULTILINE)[1])
    wait_until(lambda: not any(map(is_alive, with_pid(child))), "the child's end")


def with_pid(pid):
    return [process for process in psutil.process_iter() if process.pid == pid]


def test_nothing_starts_once_the_budget_is_spent(tmp_path):
    report = Report(tmp_path / "report.md", os.environ, budget=0)
    assert report.run("late", ["touch", tmp_path / "ran"]).startswith("NOT RUN")
    assert not (tmp_path / "ran").exists()


def test_a_machine_that_lacks_a_package_gets_a_report_that_names_it(tmp_path):
    (tmp_path / "pynvml.py").write_text("import absent_package")
    command = [sys.executable, "-m", "tests.gpu.report", "--output", tmp_path / "report.md"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "make gpu-wheels" in result.stdout
    assert "No module named 'absent_package'" in (tmp_path / "report.md").read_text()
