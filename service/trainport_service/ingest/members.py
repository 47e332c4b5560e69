"""A file inside an archive or folder, and whether it is meant as an image."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from trainport.images import IMAGE_NAME
from trainport_service.ingest.intake import refusing_damage, shown

_IMAGE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*"
    rb"|P[1-6]\s+(#.*?\n\s*)?\d+\s+\d+\s|....ftyp(avif|hei[cx]|mif1)",
    re.DOTALL,
)
_START_BYTES = 256
_PAPERWORK = re.compile(r"(?i)(^|/)(readme|licen[cs]e|citation)[^/]*$|\.(md|pdf|names|html?)$")


def starts_as_image(head: bytes) -> bool:
    return bool(_IMAGE_START.match(head))


@dataclass(frozen=True, slots=True)
class Member:
    path: str
    size: int
    open: Callable[[], IO[bytes]]

    def read(self, size: int) -> bytes:
        with refusing_damage(shown(self.path)), self.open() as file:
            return file.read(size)

    def is_paperwork(self) -> bool:
        return bool(_PAPERWORK.search(self.path))

    def is_image(self) -> bool:
        """The name counts too, so that a broken image is reported as one."""
        return bool(IMAGE_NAME.search(self.path)) or starts_as_image(self.read(_START_BYTES))
