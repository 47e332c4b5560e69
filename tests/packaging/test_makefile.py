import os
import shutil
import subprocess
import sys

import pytest

from tests.cli.commands import ROOT


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    # An outer `make test` would pass its own flags and variables down.
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    return lambda *arguments: subprocess.run(
        ["make", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_install_keeps_an_environment_and_repeats_only_for_a_new_pyproject(make, tmp_path):
    write_program(tmp_path / ".venv/bin/pip", "")
    write_program(tmp_path / ".venv/bin/python", 'echo "$@" >> calls')

    def installs_so_far():
        assert make("install").returncode == 0
        return (tmp_path / "calls").read_text().count("pip install")

    assert [installs_so_far(), installs_so_far()] == [1, 1]
    os.utime(tmp_path / ".venv/.installed", (1, 1))
    assert installs_so_far() == 2


def test_the_gpu_report_installs_nothing_and_takes_the_python_that_is_there(make, tmp_path):
    for python in ("machines", ".venv/bin/python"):
        write_program(tmp_path / python, 'echo "$0 $@"')

    def started():
        return make("gpu-report", "PYTHON=./machines").stdout.strip()

    assert started() == "./machines -m tests.gpu.report"
    (tmp_path / ".wheels").mkdir()
    assert started() == "./machines -m tests.gpu.report --wheels .wheels"
    (tmp_path / ".venv/.installed").touch()
    assert started() == ".venv/bin/python -m tests.gpu.report"


def test_an_old_python_is_refused_by_name(make, tmp_path):
    pretend = "import sys; sys.version_info = (3, 10, 0)"
    write_program(tmp_path / "old", f'exec "{sys.executable}" -c "{pretend}; $2"')
    result = make("install", "PYTHON=./old")
    assert "Python 3.11 or newer, and this is 3.10" in result.stderr
    assert not (tmp_path / ".venv").exists()
