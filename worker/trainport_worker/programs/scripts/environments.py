"""Installs a script's requirements in a cached environment on top of the worker's own."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import ScriptRequest

ENVIRONMENTS_KEPT = 20
_LINES_SHOWN = 12
_READY = "ready"
_MAY_NAME_A_FILE = re.compile(r"^\s*[-.]|/|\.(whl|zip|gz)\b")


def python_for(request: ScriptRequest, project: Path, say: Callable[[str], None]) -> Path:
    """Its environment is safe from eviction for as long as this process lives."""
    if not request.spec.script.requirements:
        return Path(sys.executable)
    folder = request.cache.folder.parent / "environments" / _key(request)
    folder.parent.mkdir(parents=True, exist_ok=True)
    fcntl.flock(os.open(folder.with_suffix(".use"), os.O_RDWR | os.O_CREAT), fcntl.LOCK_SH)
    with FileLock(folder.with_suffix(".lock")):
        if (folder / _READY).exists():
            say("The requirements are installed already.\n")
        else:
            try:
                _create(folder)
                _install(folder, request, project, say)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        (folder / _READY).touch()
    _evict(folder.parent)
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
        raise JobFailure("requirements", f"pip could not install script.requirements:\n{words}")


def _evict(parent: Path) -> None:
    last_used = {}
    for folder in filter(Path.is_dir, parent.iterdir()):
        last_used[folder] = 0.0
        with suppress(FileNotFoundError):
            last_used[folder] = (folder / _READY).stat().st_mtime
    for folder in sorted(last_used, key=last_used.__getitem__)[:-ENVIRONMENTS_KEPT]:
        with folder.with_suffix(".use").open("a") as use, suppress(BlockingIOError):
            fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _READY).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
