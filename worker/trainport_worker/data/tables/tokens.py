"""A text as the tokens of a pretrained model."""

import json

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainport.metadata import TokenInputs
from trainport_worker.data.context import Context
from trainport_worker.data.source import Feed
from trainport_worker.data.tables import ragged
from trainport_worker.models import huggingface
from trainport_worker.runtime.hardware import Hardware


def fit(training_rows: pa.Table, context: Context) -> TokenInputs:
    tokenizer, pad_id = huggingface.read_tokenizer(context.repository)
    return TokenInputs(column=training_rows.column_names[0], tokenizer=tokenizer, pad_id=pad_id)


def inherit(inputs: TokenInputs, training_rows: pa.Table, context: Context) -> TokenInputs:
    return inputs


def encode(table: pa.Table, inputs: TokenInputs) -> list[np.ndarray]:
    tokenizer = huggingface.require("tokenizers").Tokenizer.from_str(json.dumps(inputs.tokenizer))
    return ragged.pack(
        # A row with nothing to attend to would give NaN.
        encoded.ids or [inputs.pad_id]
        for texts in ragged.texts(table[inputs.column])
        for encoded in tokenizer.encode_batch(texts)
    )


class TokenFeed(Feed):
    def __init__(self, arrays: list[Tensor], inputs: TokenInputs, hardware: Hardware) -> None:
        self._arrays = arrays
        self._pad_id = inputs.pad_id
        self._hardware = hardware

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        ids, mask = ragged.unpack(self._arrays, indices)
        upload = self._hardware.upload
        return upload(ids.where(mask, self._pad_id)), upload(mask.long())


feed = TokenFeed
