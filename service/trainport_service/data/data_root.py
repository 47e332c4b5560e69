"""The shared disk from which datasets are registered by path."""

from pathlib import Path

from trainport.refusal import Refusal
from trainport_service.errors import quoted


def locate(root: Path | None, path: str) -> tuple[Path, str]:
    """Where `path` really is, and its name below the root. No link or `..` leads outside."""
    if root is None:
        raise Refusal(
            "path", "The service has no data root. Start it with --data-root, or upload the file."
        )
    try:
        root = root.resolve()
        found = (root / path).resolve()
        if not found.is_relative_to(root):
            problem = "leads outside"
        elif not (found.is_file() or found.is_dir()):
            problem = "is not a file or folder in"
        else:
            return found, found.relative_to(root).as_posix().encode().decode()
    except PermissionError:
        problem = "may not be read by the service in"
    except (OSError, RuntimeError, ValueError):
        problem = "is not a usable path in"
    raise Refusal(
        "path", f"{quoted(path)} {problem} the data root. Give a path below {str(root)!r}."
    )


def stamp(source: Path) -> str | None:
    """Changes when the file, or a file in the folder, does. None if it cannot be read."""
    try:
        if source.is_dir():
            # Imported here, as it would add numpy and Pillow to every start of the service.
            from trainport.images import fingerprint, list_folder

            return fingerprint(list_folder(source))
        facts = source.stat()
    except OSError:
        return None
    return f"{facts.st_size} {facts.st_mtime_ns}"
