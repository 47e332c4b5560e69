"""Which files git would ignore.

pathspec translates each pattern. Its own matching is not used: with `*`, `!*/` and `!*.py` it would
leave out the code in every subfolder.
"""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

# pathspec matches all that lies below a match too, so `!*/` would bring back every file. git judges
# each name by itself. A last part that no name can have holds pathspec to that.
_END = "/\0"
_TRAILING_SPACES = re.compile(r"(\\.)| +$")
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": " \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t\r\n",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


class _Rule(NamedTuple):
    folder: Path
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool


class GitIgnore:
    """The rules of each `.gitignore` up to the repository's top, and of its `info/exclude`."""

    def __init__(self, root: Path) -> None:
        self._top = next((f for f in (root, *root.parents) if (f / ".git").exists()), root)
        self._rules: dict[Path, list[_Rule]] = {}

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """Judges `path` alone: the caller does not enter a folder that is ignored."""
        name = _bytewise(os.fsencode(path.as_posix())) + _END
        for rule in reversed(self._rules_in(path.parent)):
            below = name[len(os.fsencode(rule.folder).rstrip(b"/")) + 1 :]
            if (is_folder or not rule.only_folders) and rule.regex.match(below):
                return rule.ignores
        return False

    def _rules_in(self, folder: Path) -> list[_Rule]:
        if folder not in self._rules:
            if folder == self._top or (folder / ".git").exists():
                inherited = list(_read(folder / ".git/info/exclude", folder))
            else:
                inherited = self._rules_in(folder.parent)
            self._rules[folder] = [*inherited, *_read(folder / ".gitignore", folder)]
        return self._rules[folder]


def _read(file: Path, folder: Path) -> Iterator[_Rule]:
    if file.is_symlink() or not file.is_file():
        return
    for line in _bytewise(file.read_bytes().removeprefix(b"\xef\xbb\xbf")).split("\n"):
        text = _TRAILING_SPACES.sub(r"\1", line.removesuffix("\r"))
        glob = text.removeprefix("!").removesuffix("/")
        if glob and not text.startswith("#") and (regex := _compile(glob)):
            yield _Rule(folder, regex, not text.startswith("!"), text.endswith("/"))


def _compile(glob: str) -> re.Pattern[str] | None:
    """None for a malformed pattern, which to git matches nothing."""
    glob = "/" + glob.removeprefix("/") if "/" in glob else f"**/{glob}"
    glob = re.sub(r"(?<![^/])\*{3,}(?![^/])", "**", glob).replace("[\\]", "[]")
    if glob.endswith("/**"):
        glob += "/*"
    for name, members in _CLASSES.items():
        glob = glob.replace(name, members)
    try:
        regex, _ = GitIgnoreSpecPattern.pattern_to_regex(glob + _END)
        with warnings.catch_warnings(action="ignore"):  # Of what `[[` may come to mean.
            # To pathspec, `[!a]` matches a slash too.
            return re.compile(re.sub(r"(?=\[\^[^/])", "(?!/)", regex), re.DOTALL) if regex else None
    except (ValueError, re.error):
        return None


def _bytewise(content: bytes) -> str:
    """git's patterns work on bytes."""
    return content.decode("latin-1")
