"""Tells of an exception from where the user's own code begins, under the user's own file names."""

import re
import traceback
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from traceback import FrameSummary, TracebackException

CODE_FOLDER = "code"
_OUR_FOLDER = Path(__file__).parents[1]


class Blame:
    def __init__(self, scratch_dir: Path) -> None:
        self._folder = scratch_dir / CODE_FOLDER

    @cached_property
    def _prefix(self) -> re.Pattern[str]:
        """Each source text and each bundle has a folder of its own in there."""
        return re.compile(re.escape(str(self._folder)) + "/[^/]+/")

    def innermost(self, frames: Iterable[FrameSummary]) -> FrameSummary | None:
        own = [frame for frame in frames if self._prefix.match(frame.filename)]
        return own[-1] if own else None

    def culprit(self, error: BaseException) -> FrameSummary | None:
        """The user's line that was running."""
        if isinstance(error, SyntaxError) and self._prefix.match(error.filename or ""):
            return FrameSummary(str(error.filename), error.lineno, "<module>")
        return self.innermost(traceback.extract_tb(error.__traceback__))

    def place(self, frame: FrameSummary) -> str:
        where = f"{self._shorten(frame.filename)}, line {frame.lineno}"
        return f"{where} (`{frame.line[:200]}`)" if frame.line else where

    def summary(self, error: BaseException) -> str:
        """The exception, after the user's line if there is one."""
        words = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, SyntaxError):
            words = f"{type(error).__name__}: {error.msg}"
        elif isinstance(error, SystemExit):
            words = f"The code called sys.exit({error.code!r}) before the job had ended."
        frame = self.culprit(error)
        return self._shorten(f"{self.place(frame)}: {words}" if frame else words)

    def traceback(self, error: BaseException) -> str:
        whole = TracebackException.from_exception(error)
        if self.culprit(error):
            while whole.stack and not self._prefix.match(whole.stack[0].filename):
                del whole.stack[0]
            whole.stack[:] = [frame for frame in whole.stack if not _is_ours(frame)]
        return self._shorten("".join(whole.format()))

    def _shorten(self, text: str) -> str:
        return self._prefix.sub("", text)


def _is_ours(frame: FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_OUR_FOLDER)
