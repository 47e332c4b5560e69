"""What every reader is handed: the request, a place to write, and a place for warnings."""

import errno
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Protocol

from trainport.refusal import Refusal
from trainport.resources import JobWarning
from trainport_service.ingest.limits import FREE_EXPANSION_BYTES, MAX_BYTES, MAX_EXPANSION
from trainport_service.ingest.request import IngestRequest

MAX_EXAMPLES = 10
MAX_SHOWN_CHARACTERS = 120
_COPY_BYTES = 2**20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Source:
    """A file or folder to be read."""

    path: Path
    head: bytes
    """A file's first bytes."""
    archive: zipfile.ZipFile | None
    """The open zip, for the formats that are one."""


def shown(text: str) -> str:
    """A user's text, short and with nothing in it that a terminal would act on."""
    if len(text) > MAX_SHOWN_CHARACTERS:
        half = MAX_SHOWN_CHARACTERS // 2
        text = f"{text[:half]}…{text[-half:]}"
    return repr(text)


def listed(texts: Iterable[str]) -> str:
    first = [shown(text) for text in islice(texts, MAX_EXAMPLES + 1)]
    return ", ".join(first[:MAX_EXAMPLES]) + (" and more" if len(first) > MAX_EXAMPLES else "")


@contextmanager
def refusing_damage(what: str) -> Iterator[None]:
    """Blame the file for whatever a library raises on it: each fails in its own many ways."""
    try:
        yield
    except (Refusal, MemoryError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Refusal(
            "file",
            f"{what} is damaged or cut short ({shown(str(error))}). Save it afresh and send it "
            "again.",
        ) from error


@dataclass
class _Warning:
    summary: str
    examples: list[str] = field(default_factory=list)
    count: int = 0


class Intake:
    """One reading of one upload."""

    def __init__(self, request: IngestRequest, scratch: Path) -> None:
        self.request = request
        self.options = request.options
        self.predicting = request.purpose == "prediction"
        self.scratch = scratch
        self.is_for_member = False
        self._unpacked_files = 0
        self._warnings: dict[str, _Warning] = {}

    @cached_property
    def stored(self) -> Path:
        """The folder for the stored form."""
        (folder := self.scratch / "stored").mkdir()
        return folder

    @cached_property
    def _unpacked_limit(self) -> int:
        source = self.request.source
        allowed = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * source.stat().st_size)
        return MAX_BYTES if source.is_dir() else min(MAX_BYTES, allowed)

    def for_member(self, *, header: bool | None) -> "Intake":
        """For a file of an archive that is read beside the others, with a folder of its own."""
        options = self.options.model_copy(update={"header": header})
        request = self.request.model_copy(update={"options": options})
        inner = Intake(request, Path(tempfile.mkdtemp(dir=self.scratch)))
        inner.is_for_member = True
        return inner

    def adopt_warnings(self, other: "Intake") -> None:
        self._warnings |= other._warnings

    def warn(self, code: str, summary: str, example: str | None = None) -> None:
        """Warnings of one code become one: the summary, then the first few examples."""
        warning = self._warnings.setdefault(code, _Warning(summary))
        if example is not None:
            warning.count += 1
            if warning.count <= MAX_EXAMPLES:
                warning.examples.append(example)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Takes back the warnings of a reading that is refused."""
        before = deepcopy(self._warnings)
        try:
            yield
        except Refusal:
            self._warnings = before
            raise

    def warnings(self) -> list[JobWarning]:
        result = []
        for code, warning in self._warnings.items():
            message = warning.summary
            if warning.examples:
                more = warning.count - len(warning.examples)
                message += ": " + "; ".join(warning.examples)
                message += f"; and {more:,} more." if more else "."
            result.append(JobWarning(code=code, message=message))
        return result

    def check_unpacked(self, size_bytes: int) -> None:
        if size_bytes > self._unpacked_limit:
            raise Refusal(
                "file",
                f"It unpacks to more than {self._unpacked_limit:,} bytes. The limits are "
                f"{MAX_EXPANSION} times the packed size and {MAX_BYTES // 2**30} GiB. Send it "
                "without compression, or send a part of it.",
            )

    def unpack(self, packed: Readable) -> Path:
        """Copy a stream to a scratch file, whose name owes nothing to the upload."""
        self._unpacked_files += 1
        path = self.scratch / f"unpacked-{self._unpacked_files}"
        with path.open("wb") as file:
            while chunk := packed.read(_COPY_BYTES):
                self.check_unpacked(file.tell() + len(chunk))
                file.write(chunk)
        return path
