"""Files that are not read, told apart so that the refusal can say what to do."""

import re
from typing import NoReturn

from trainport.refusal import Refusal
from trainport_service.ingest.encoding import detect_encoding
from trainport_service.ingest.intake import Intake, Source

_SAVE_AS_TABLE = "Save it as CSV, xlsx or Parquet."
_KNOWN = {
    rb"\xd0\xcf\x11\xe0": f"an old .xls workbook, or one with a password. {_SAVE_AS_TABLE}",
    rb"%PDF": f"a PDF. {_SAVE_AS_TABLE}",
    rb"SQLite format 3|ARROW1|\x89HDF": f"a SQLite, Arrow or HDF5 file. {_SAVE_AS_TABLE}",
    rb"\x80[\x02-\x05]": f"a pickle, which could run code and is never loaded. {_SAVE_AS_TABLE}",
    rb"\x93NUMPY": "a single array. Save it with numpy.savez(file, x=x, y=y).",
    rb"Rar!\x1a|7z\xbc\xaf|\x28\xb5\x2f\xfd": "packed with RAR, 7-Zip or zstd. Use zip or gzip.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|table)": (
        f"a web page or XML, which is also what a failed download leaves. {_SAVE_AS_TABLE}"
    ),
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data.",
}
_UNKNOWN = (
    "in no known format. Send CSV, TSV, xlsx, Parquet, JSON Lines, .npz, or a zip or tar of images."
)
_CONTROL_CHARACTERS = re.compile(r"[\x02-\x08\x0e-\x19]")


def recognises(source: Source) -> bool:
    text = source.head.decode(detect_encoding(source.head), "replace")
    return bool(_known(source)) or len(_CONTROL_CHARACTERS.findall(text)) > len(text) / 50


def read(source: Source, intake: Intake) -> NoReturn:
    raise Refusal("file", f"The file is {_known(source) or _UNKNOWN}")


def _known(source: Source) -> str | None:
    return next((what for start, what in _KNOWN.items() if re.match(start, source.head)), None)
