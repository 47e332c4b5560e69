"""The wheel, built and installed with no network, where the checkout cannot be seen."""

import json
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile

import httpx
import pytest

from tests.cli.commands import ROOT
from tests.support.cluster import TINY_JOB, Program
from trainport import Client
from trainport.extras import EXTRAS, is_installed

PACKAGES = {
    "trainport": ROOT,
    "trainport_service": ROOT / "service",
    "trainport_worker": ROOT / "worker",
}


def pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-index", "--no-cache-dir"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


def test_it_holds_every_file_of_the_three_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as packed:
        held = {name for name in packed.namelist() if ".dist-info/" not in name}
    assert held == {
        str(file.relative_to(parent))
        for name, parent in PACKAGES.items()
        for file in (parent / name).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert "trainport_service/dashboard/static/index.html" in held
    assert "trainport_service/migrations/versions/v0001_first_tables.py" in held


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_command_for_an_extra_installs_what_the_project_declares(extra):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = list(declared["optional-dependencies"][extra])
    for each in wanted:
        if each.startswith("trainport["):
            wanted += declared["optional-dependencies"][each.removeprefix("trainport[")[:-1]]
    assert set(EXTRAS[extra].values()) == {each for each in wanted if "trainport" not in each}
    assert is_installed(extra)


class Up(Program):
    def command(self):
        return [*self.prefix, "up"]


def test_installed_it_trains_a_job_outside_the_checkout(wheel, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    pip("--python", home / "bin" / "python", "install", "--ignore-installed", "--no-compile", wheel)
    # Python adds a folder that is named so, but not the editable installs that the folder names.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    outside = ["env", "--unset=PYTHONPATH", f"--chdir={tmp_path}"]
    show_path = [
        *outside,
        home / "bin" / "python",
        "-c",
        "import json, sys; print(json.dumps(sys.path))",
    ]
    assert not set(json.loads(subprocess.check_output(show_path))) & set(
        map(str, PACKAGES.values())
    )

    settings = {"data_dir": tmp_path / "data", "port": 0, "cpu_devices": 2}
    up = Up("up", tmp_path / "up.log", settings, prefix=[*outside, home / "bin" / "trainport"])
    try:
        url = up.wait_for_output(r"API: +(\S+)\s")[1]
        with Client(url) as client:
            job = client.submit(TINY_JOB | {"parallel": {"strategy": "ddp", "devices": 2}})
            assert client.wait(job.id).status == "succeeded"
        page = httpx.get(url, follow_redirects=True, trust_env=False).raise_for_status()
        assert page.headers["content-type"].startswith("text/html")
    finally:
        up.stop()
