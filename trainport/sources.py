"""The URLs from which datasets may be imported, and the prefixes that allow them."""

import re
from dataclasses import dataclass
from typing import Self

FORMS = "s3://BUCKET/KEY or hf://datasets/OWNER/NAME/FILE"
_ROOTS = {"s3://": "s3", "hf://datasets/": "hf"}
_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,253}[a-z0-9]")
_HUB_NAME = r"\w[\w.-]{0,95}"


@dataclass(frozen=True)
class Source:
    """Compared part by part, and just as it is written: nothing is decoded or resolved."""

    scheme: str
    parts: tuple[str, ...]
    """The bucket, or the owner and the repository; and then the path."""
    revision: str | None = None
    is_folder: bool = False

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises `ValueError`, with words for whoever wrote it."""
        root = next((root for root in _ROOTS if url.startswith(root)), None)
        if root is None:
            raise ValueError(f"Write it as {FORMS}")
        rest, revision = url.removeprefix(root), None
        parts = rest.removesuffix("/").split("/") if rest else []
        if not all(map(is_plain, parts)):
            raise ValueError(
                "Write the path as it is stored, with no empty part, `.`, `..`, backslash or "
                "%-encoding"
            )
        if _ROOTS[root] == "s3" and not (parts and _BUCKET.fullmatch(parts[0])):
            raise ValueError("Name a bucket after s3://, with no host, port or user")
        if _ROOTS[root] == "hf":
            if len(parts) > 1 and "@" in parts[1]:
                parts[1], _, revision = parts[1].partition("@")
            names = [*parts[:2], *([] if revision is None else [revision])]
            if not all(re.fullmatch(_HUB_NAME, name, re.ASCII) for name in names):
                raise ValueError("Name the repository as OWNER/NAME, or as OWNER/NAME@REVISION")
        return cls(_ROOTS[root], tuple(parts), revision, url.endswith("/"))

    def holds(self, other: "Source") -> bool:
        """Whether the other is this one, or lies below it."""
        is_below = other.parts[: len(self.parts)] == self.parts
        return self.scheme == other.scheme and is_below and self.revision in (None, other.revision)


def is_plain(part: str) -> bool:
    """No server or proxy can take it for a step out of its folder."""
    is_encoded = re.search("%[0-9a-fA-F]{2}", part)
    return bool(part.strip(". ")) and part.isprintable() and "\\" not in part and not is_encoded


def prefixes_in(setting: str | None) -> list[str]:
    return [prefix.strip() for prefix in (setting or "").split(",") if prefix.strip()]
