"""numpy's .npz, holding `x` and `y`."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from trainport.manifest import X_FILE, Y_FILE, ArrayFacts, Column, Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.intake import Intake, Source, listed, refusing_damage, shown
from trainport_service.ingest.tables.profile import profile_column

_CHUNK_BYTES = 16 * 2**20
_HOW_TO_SAVE = "Save it with numpy.savez(file, x=x, y=y)."


def recognises(source: Source) -> bool:
    names = source.archive.namelist() if source.archive else []
    return bool(names) and all(name.endswith(".npy") for name in names)


def read(source: Source, intake: Intake) -> Manifest:
    assert source.archive is not None
    members = {name.removesuffix(".npy").lower(): name for name in source.archive.namelist()}
    wanted = ("x",) if intake.predicting else ("x", "y")
    if absent := [name for name in wanted if name not in members]:
        raise Refusal("file", f"It has {listed(members)} but no {absent[0]}. {_HOW_TO_SAVE}")
    for name in members:
        if name not in ("x", "y"):
            intake.warn("unused_arrays", "Left out arrays other than x and y", shown(name))

    x = _load(source.archive, members["x"], intake)
    if x.dtype.kind == "U":
        raise Refusal("file", "x holds text. Give it numbers, or send a table.")
    x = x.reshape(-1, 1) if x.ndim == 1 else x
    y = None if intake.predicting else _load(source.archive, members["y"], intake)
    if y is not None:
        if len(y) != len(x):
            raise Refusal("file", f"x has {len(x):,} rows and y {len(y):,}. Make them the same.")
        y = y.reshape(-1) if y.size == len(y) else y
        _store("y", y, intake.stored / Y_FILE)
    _store("x", x, intake.stored / X_FILE)
    facts = ArrayFacts(
        x_shape=list(x.shape),
        x_dtype=str(x.dtype.newbyteorder("=")),
        y_shape=None if y is None else list(y.shape),
        y_dtype=None if y is None else str(y.dtype.newbyteorder("=")),
        y=_profile(y) if y is not None and y.ndim == 1 else None,
    )
    return Manifest(kind="arrays", rows=len(x), arrays=facts)


def _load(archive: zipfile.ZipFile, member: str, intake: Intake) -> NDArray[Any]:
    name = member.removesuffix(".npy")
    with refusing_damage(f"The array {name}"):
        with archive.open(member) as packed:
            is_first_version = npy.read_magic(packed) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = read(packed)
        if dtype.kind not in "biufU" or (dtype.kind == "f" and dtype.itemsize > 8):
            raise Refusal(
                "file",
                f"{name} has the type {shown(str(dtype))}; objects are never unpickled. Convert "
                f"it, such as with {name}.astype('float32'), or astype(str) for labels.",
            )
        if not shape or 0 in shape:
            raise Refusal("file", f"{name} has the shape {shape}, with no rows. {_HOW_TO_SAVE}")
        with archive.open(member) as packed:
            array: NDArray[Any] = np.load(intake.unpack(packed), mmap_mode="r", allow_pickle=False)
    return array


def _chunks(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    rows = max(1, _CHUNK_BYTES // array[:1].nbytes)
    native = array.dtype.newbyteorder("=")
    for start in range(0, len(array), rows):
        yield start, np.ascontiguousarray(array[start : start + rows], dtype=native)


def _store(name: str, array: NDArray[Any], path: Path) -> None:
    description = npy.dtype_to_descr(array.dtype.newbyteorder("="))
    with path.open("wb") as file:
        header = {"descr": description, "fortran_order": False, "shape": array.shape}
        npy.write_array_header_1_0(file, header)
        for start, chunk in _chunks(array):
            if chunk.dtype.kind == "f" and not (finite := np.isfinite(chunk)).all():
                place = np.unravel_index(finite.argmin(), chunk.shape)
                raise Refusal(
                    "file",
                    f"{name}[{start + place[0]}] holds {chunk[place]}. Fill in or remove the rows "
                    "that are not finite.",
                )
            file.write(chunk.tobytes())


def _profile(y: NDArray[Any]) -> Column:
    if y.dtype.kind == "U":
        return profile_column("y", "category", (pa.array(chunk) for _, chunk in _chunks(y)))
    whole = all(
        ((chunk % 1 == 0) & (abs(chunk / 1.0) < np.float64(2**63))).all() for _, chunk in _chunks(y)
    )
    dtype = np.int64 if whole else np.float64
    return profile_column("y", "number", (pa.array(chunk.astype(dtype)) for _, chunk in _chunks(y)))
