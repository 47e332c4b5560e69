"""A target of several labels a row, as a row of booleans."""

import pyarrow as pa
import torch
from torch import Tensor

from trainport.labels import all_labels, labels_in
from trainport.metadata import Label
from trainport.spec import MAX_CLASSES
from trainport_worker.runtime.errors import JobFailure

MAX_LABEL_CELLS = 2**31


def find_labels(cells: pa.ChunkedArray, separator: str | None) -> list[Label]:
    """The service has checked their number only if the manifest lists the cells."""
    labels = all_labels(cells.unique().drop_null().to_pylist(), separator)
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise JobFailure(
            "invalid_data",
            f"The target has {len(labels):,} labels, and may have from 2 to {MAX_CLASSES:,}. Check "
            "dataset.target and dataset.label_separator.",
        )
    return list(labels)


def encode_labels(cells: pa.ChunkedArray, labels: list[Label], separator: str | None) -> Tensor:
    if len(cells) * len(labels) > MAX_LABEL_CELLS:
        raise JobFailure(
            "invalid_data",
            f"{len(cells):,} rows times {len(labels):,} labels are more than {MAX_LABEL_CELLS:,}. "
            "Upload fewer rows, or leave out the rarest labels.",
        )
    places = {str(label): place for place, label in enumerate(labels)}
    coded = cells.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    found = [labels_in(cell, separator) for cell in coded.dictionary.to_pylist()]
    try:
        pairs = [(index, places[label]) for index, own in enumerate(found) for label in own]
    except KeyError as error:
        raise JobFailure(
            "invalid_data",
            f"dataset.validation has a label that training never has: {error!s:.80}. Correct it, "
            "or remove those rows.",
        ) from None
    sets = torch.zeros(len(found), len(labels), dtype=torch.bool)
    sets[tuple(torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T)] = True
    return sets[torch.tensor(coded.indices.to_numpy(), dtype=torch.long)]
