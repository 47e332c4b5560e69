"""Installs a script's requirements in a cached environment on top of the worker's own."""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections import deque
from collections.abc import Callable
from pathlib import Path

from trainport_worker.runtime.errors import JobFailure, is_disk_full
from trainport_worker.runtime.messages import ScriptRequest

_LINES_SHOWN = 12
_MAY_NAME_A_FILE = re.compile(r"^\s*[-.]|/|\.(whl|zip|gz)\b")


def python_for(request: ScriptRequest, project: Path, say: Callable[[str], None]) -> Path:
    """Its environment is safe from eviction for as long as this process lives."""
    if not request.spec.script.requirements:
        return Path(sys.executable)
    is_new = False

    def fill(folder: Path) -> None:
        nonlocal is_new
        is_new = True
        _create(folder)
        _install(folder, request, project, say)

    folder = request.cache.obtain_folder(f"environment-{_key(request)}", fill)
    if not is_new:
        say("The requirements are installed already.\n")
    return folder / "bin" / "python"


def _key(request: ScriptRequest) -> str:
    script = request.spec.script
    settings = {name: value for name, value in request.env.items() if name.startswith("PIP_")}
    words = [*script.requirements, *settings.values()]
    uses_bundle = script.bundle and (settings or any(map(_MAY_NAME_A_FILE.search, words)))
    # A fetched file is named by its hash.
    bundle = request.files.bundles[script.bundle].name if script.bundle and uses_bundle else None
    worker = [sys.prefix, sys.version, importlib.metadata.version("torch")]
    facts = json.dumps([script.requirements, settings, bundle, worker], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()[:24]


def _create(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    # `system_site_packages` would skip the worker's packages when it has a venv of its own.
    inherited = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        inherited.insert(0, site.getusersitepackages())
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    lines = [f"import site; site.addsitedir({path!a})\n" for path in inherited]
    (packages / "worker.pth").write_text("".join(lines))


def _install(
    folder: Path, request: ScriptRequest, project: Path, say: Callable[[str], None]
) -> None:
    last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)
    # In the project, since pip looks for `-r` and `--find-links` beside the file.
    with tempfile.NamedTemporaryFile("w", dir=project, suffix=".txt", encoding="utf-8") as listing:
        listing.write("\n".join(request.spec.script.requirements))
        listing.flush()
        quiet = ["--no-input", "--disable-pip-version-check", "--progress-bar=off"]
        with subprocess.Popen(
            [folder / "bin" / "python", "-P", "-m", "pip", "install", *quiet, "-r", listing.name],
            cwd=project,
            env=os.environ | request.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as pip:
            for line in pip.stdout or ():
                last_lines.append(line.replace(listing.name, "script.requirements"))
                say(last_lines[-1])
    if pip.returncode:
        words = "".join(last_lines).strip()[-4000:]
        code = "disk_full" if is_disk_full(Exception(words)) else "requirements"
        raise JobFailure(code, f"pip could not install script.requirements:\n{words}")
