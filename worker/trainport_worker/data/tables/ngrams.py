"""A text as the set of its words and pairs of words, in any script."""

import math
import re
import unicodedata
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from trainport.catalogue import GROWING_MODELS
from trainport.memo import once_for_each
from trainport.metadata import NgramInputs
from trainport_worker.data.dataset import Feed
from trainport_worker.data.tables import ragged
from trainport_worker.data.tables.unknown import warn_of_unknown
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware

MAX_VOCABULARY = 200_000
MAX_WORDS_PER_TEXT = 2000
_MAX_TEXTS_COUNTED = 200_000

# Each of these characters is a word by itself: punctuation, symbols and emoji; and Thai, Lao,
# Tibetan, Burmese, Khmer, Chinese, Japanese and Korean, whose words spaces do not set apart.
_MARKS = r"!-/:-@\[-`{-~\u00a1-\u00bf\u2000-\u2bff\U0001f000-\U0001faff"
_UNSPACED = (
    r"\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)
_TOKEN_PATTERN = rf"[^\s{_MARKS}{_UNSPACED}]+|\S"


def _ngrams(text: str, pattern: re.Pattern[str]) -> dict[str, None]:
    words = pattern.findall(unicodedata.normalize("NFKC", text).casefold())[:MAX_WORDS_PER_TEXT]
    return dict.fromkeys([*words, *map(" ".join, pairwise(words))])


def fit(training_rows: pa.Table, context: Context) -> NgramInputs:
    stride = math.ceil(len(training_rows) / _MAX_TEXTS_COUNTED)
    sample = training_rows.column(0).take(np.arange(0, len(training_rows), stride))
    pattern, counts = re.compile(_TOKEN_PATTERN), Counter[str]()
    for texts in ragged.texts(sample):
        for text in texts:
            counts.update(_ngrams(text, pattern).keys())
    common = counts.most_common(MAX_VOCABULARY)
    return NgramInputs(
        column=training_rows.column_names[0],
        token_pattern=_TOKEN_PATTERN,
        vocabulary=[ngram for ngram, _ in common],
        idf=[round(1 + math.log((1 + len(sample)) / (1 + count)), 4) for _, count in common],
    )


def inherit(inputs: NgramInputs, training_rows: pa.Table, context: Context) -> NgramInputs:
    own, known = fit(training_rows, context), set(inputs.vocabulary)
    new = [place for place, ngram in enumerate(own.vocabulary) if ngram not in known]
    # Twice the usual limit, so that a full vocabulary still has room for the next dataset's.
    room = 2 * MAX_VOCABULARY - len(known) if context.spec.model.name in GROWING_MODELS else 0
    # By the rule for `idf` in `fit`, each of these is in proportion to a count plus one.
    frequencies = np.exp(-np.array(own.idf))
    lost = frequencies[new[room:]].sum() / (frequencies.sum() or 1)
    warn_of_unknown({inputs.column: lost}, context)
    own.vocabulary = inputs.vocabulary + [own.vocabulary[place] for place in new[:room]]
    own.idf = inputs.idf + [own.idf[place] for place in new[:room]]
    return own


@once_for_each
def _ids(inputs: NgramInputs) -> dict[str, int]:
    return {ngram: number for number, ngram in enumerate(inputs.vocabulary, start=1)}


@once_for_each
def _weights(inputs: NgramInputs) -> Tensor:
    return torch.tensor([0.0, *inputs.idf])


def encode(table: pa.Table, inputs: NgramInputs) -> list[np.ndarray]:
    pattern, ids = re.compile(inputs.token_pattern), _ids(inputs)
    return ragged.pack(
        [ids[ngram] for ngram in _ngrams(text, pattern) if ngram in ids]
        for texts in ragged.texts(table[inputs.column])
        for text in texts
    )


class NgramFeed(Feed):
    def __init__(self, arrays: list[Tensor], inputs: NgramInputs, hardware: Hardware) -> None:
        self._arrays = arrays
        self._idf = _weights(inputs)
        self._hardware = hardware

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        ids, _ = ragged.unpack(self._arrays, indices)
        return self._hardware.upload(ids), self._hardware.upload(F.normalize(self._idf[ids]))

    def sizes(self, micro_batches: Tensor) -> Tensor:
        return ragged.longest(self._arrays, micro_batches)


feed = NgramFeed
