"""A text as the tokens of a pretrained model."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainport.memo import once_for_each
from trainport.metadata import TokenInputs
from trainport_worker.data.dataset import Feed
from trainport_worker.data.tables import ragged
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware

MAX_TOKENS = 512


def fit(training_rows: pa.Table, context: Context) -> TokenInputs:
    tokenizer = hub.read_tokenizer(context.repository)
    config = hub.configure(hub.read_config(context.repository)).get_text_config()
    positions = getattr(config, "max_position_embeddings", MAX_TOKENS)
    backend, pad_id = tokenizer.backend_tokenizer, tokenizer.pad_token_id
    backend.enable_truncation(min(MAX_TOKENS, tokenizer.model_max_length, positions))
    backend.no_padding()
    return TokenInputs(
        column=training_rows.column_names[0],
        tokenizer=json.loads(backend.to_str()),
        pad_id=(tokenizer.eos_token_id or 0) if pad_id is None else pad_id,
    )


def inherit(inputs: TokenInputs, training_rows: pa.Table, context: Context) -> TokenInputs:
    return inputs


@once_for_each
def _tokenizer(inputs: TokenInputs) -> Any:
    return hub.require("tokenizers").Tokenizer.from_str(json.dumps(inputs.tokenizer))


def encode(table: pa.Table, inputs: TokenInputs) -> list[np.ndarray]:
    tokenizer = _tokenizer(inputs)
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

    def sizes(self, micro_batches: Tensor) -> Tensor:
        return ragged.longest(self._arrays, micro_batches)


feed = TokenFeed
