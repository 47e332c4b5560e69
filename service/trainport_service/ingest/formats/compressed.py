"""Any other format, compressed with gzip, bzip2 or xz."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

from trainport_service.ingest.intake import Intake, Source, refusing_damage

_OPENERS: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.GzipFile,
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
    rb"\xfd7zXZ": lzma.LZMAFile,
}


def recognises(source: Source) -> bool:
    return any(re.match(start, source.head) for start in _OPENERS)


def read(source: Source, intake: Intake) -> Path:
    opener = next(opener for start, opener in _OPENERS.items() if re.match(start, source.head))
    with refusing_damage("The compressed file"), opener(source.path) as packed:
        return intake.unpack(packed)
