"""Downloads what the GPU report needs, for a machine that has PyTorch and no network."""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.gpu.report import ROOT

# Too large to carry, and on nearly every machine that has PyTorch.
EXPECTED_THERE = {"torch", "torchvision", "numpy", "pyarrow"}
GLIBC_VERSIONS = range(17, 29)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.wheels", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="default: %(default)s")
    parser.add_argument("--machine", default="x86_64", help="default: %(default)s")
    options = parser.parse_args()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [each for each in dependencies if Requirement(each).name not in EXPECTED_THERE]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_VERSIONS)]
    for earlier in options.folder.glob("*.whl"):  # Two versions of one could not be installed.
        earlier.unlink()
    return subprocess.call(
        [
            *(sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"),
            *(f"--dest={options.folder}", f"--python-version={options.python_version}"),
            *(f"--platform={platform}_{options.machine}" for platform in platforms),
            *(*wanted, "pytest", "pytest-timeout"),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
