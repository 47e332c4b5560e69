"""From an upload to the rows that a language model trains on."""

import hashlib
import json
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainport.defaults.language import language_columns
from trainport.language import ChatInputs, Preview, Span
from trainport.manifest import TABLE_FILE
from trainport.metadata import ModelMetadata
from trainport_worker.data.chats.dataset import TokenDataset
from trainport_worker.data.chats.template import Template, Unwritable
from trainport_worker.data.chats.tokens import Sequence, TokenRows, tokenise
from trainport_worker.data.dataset import Subset
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_keys, split_rows
from trainport_worker.data.uploads import warn_of_twins
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset

USUAL_MAX_LENGTH = 2048
_CACHE_VERSION = 2
# Some templates write the date. Rows must have the same tokens on any day and on any machine.
_TRAINING_DAY = datetime(2025, 1, 1)
_ROWS_NAMED = 5
_ROWS_PREVIEWED = 3


class Chats(DataSource):
    names = ("chats",)

    def load(self) -> Data:
        files, hardware = self.context.request.files, self.context.hardware
        assert files.dataset is not None
        inputs, template = self._fit(files.dataset)
        dataset = TokenDataset(self._tokens(files.dataset, inputs, template), hardware)
        usable = self._usable(dataset.rows, inputs, "rows")
        # All rows are split, so that max_length has no say in which of them validate.
        sides = split_rows(dataset.targets, self.spec, split_keys(files.dataset, self.spec))
        train, validation = (Subset(dataset, rows[usable[rows]]) for rows in sides)
        if files.validation:
            other = TokenDataset(self._tokens(files.validation, inputs, template), hardware)
            usable = self._usable(other.rows, inputs, "validation rows")
            validation = Subset(other, usable.nonzero().flatten())
        if not train or (self.spec.dataset.validation and not validation):
            raise JobFailure(
                "invalid_data",
                f"No {'validation' if train else 'training'} row has a token to score within "
                f"{inputs.max_length:,} tokens. Raise dataset.max_length, and check that the rows "
                "have the assistant's answers, with no `weight` of 0.",
            )
        if validation and not files.checkpoint:
            warn_of_twins(_hashes(train), _hashes(validation), self.context)
        return Data(
            inputs,
            train,
            validation,
            str(self.spec.task),
            has_fixed_shapes=False,
            preview=partial(_preview, dataset.rows, train, template, inputs.max_length),
        )

    def evaluation(self, trained: ModelMetadata) -> Data:
        data = self.load()
        # A task tries the model on a training row or two.
        return replace(data, train=data.train.sample(2), validation=data.train, trained=trained)

    def _fit(self, upload: LocalDataset) -> tuple[ChatInputs, Template]:
        asked, model = self.spec.dataset, self.spec.model
        inherited = self.context.inherited(ChatInputs)
        inputs = inherited.model_copy() if inherited else _from_repository(self.context.repository)
        inputs.template = model.chat_template or inputs.template
        inputs.column = asked.prompt or asked.text or "messages"
        inputs.whole_texts = not _has_chats(upload, [inputs.column]) and not asked.prompt
        inputs.max_length = asked.max_length or min(USUAL_MAX_LENGTH, inputs.context_length)
        if inputs.max_length > inputs.context_length:
            message = f"The model takes {inputs.context_length:,} tokens. Lower dataset.max_length."
            raise JobFailure("invalid_model", message)
        if inputs.template is None and _has_chats(upload, language_columns(asked)):
            raise JobFailure(
                "invalid_model",
                f"{model.repo} has no chat template, as is usual for a base model. Use its "
                "instruction-tuned version, or give a template's text as model.chat_template.",
            )
        template = Template(inputs, _TRAINING_DAY)
        if not inherited:
            _settle_stops(inputs, template)
        return inputs, template

    def _tokens(self, upload: LocalDataset, inputs: ChatInputs, template: Template) -> TokenRows:
        asked, columns = self.spec.dataset, language_columns(self.spec.dataset)
        # In a table with no layout, a column of that name was not read as turns.
        columns = [*columns, *["history"] * bool(upload.manifest.layout)]

        def write(path: Path) -> None:
            tokenise(upload, columns, asked, template, inputs.max_length).write(path)

        roles = asked.model_dump(include={"text", "prompt", "completion", "chosen", "rejected"})
        identity = upload.manifest.files[TABLE_FILE].sha256, roles, inputs.model_dump_json()
        key = hashlib.sha256(repr((identity, _CACHE_VERSION)).encode()).hexdigest()
        cache = self.context.request.cache
        return TokenRows.read(cache.obtain(f"tokens-{key}", upload.manifest.size_bytes, write))

    def _usable(self, rows: TokenRows, inputs: ChatInputs, what: str) -> torch.Tensor:
        """Which rows are used. Whatever is cut, left out or odd is counted and named."""
        policy, warn = self.spec.dataset.too_long, self.context.warn
        too_long, empty = rows.full_lengths > inputs.max_length, rows.scored_counts == 0
        if too_long.any():
            found = (
                f"{_named(too_long, what)} are longer than {inputs.max_length:,} tokens, up to "
                f"{rows.full_lengths.max():,}"
            )
            if policy == "error":
                advice = "Raise dataset.max_length, or set dataset.too_long to truncate or drop."
                raise JobFailure("invalid_data", f"{found}. {advice}")
            fate = "are left out" if policy == "drop" else "lose their ends"
            warn("rows_too_long", f"{found}, and {fate}. Raise dataset.max_length to keep them.")
        dropped = too_long & (policy == "drop")
        if (empty & ~dropped).any():
            warn(
                "nothing_to_score",
                f"{_named(empty & ~dropped, what)} have no answer to score, or none within "
                f"{inputs.max_length:,} tokens, and are left out.",
            )
        if rows.spells_special.any():
            warn(
                "special_tokens",
                f"{_named(rows.spells_special, what)} spell a special token, such as the one that "
                "ends a turn. It is read as that token, though a user's turn is never scored. "
                "Remove it from them, unless that is meant.",
            )
        if rows.has_tools.any() and "tools" not in (inputs.template or ""):
            warn(
                "tools_not_shown",
                f"{_named(rows.has_tools, what)} have `tools`, which the model's chat template "
                "does not show. Use a model whose template does, or give model.chat_template.",
            )
        return torch.from_numpy(~(empty | dropped))


def _from_repository(folder: Path) -> ChatInputs:
    tokenizer, config = hub.read_tokenizer(folder), hub.configure(hub.read_config(folder))
    with hub.explained("use the repository's tokenizer. It needs a tokenizer.json"):
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
    if tokenizer.eos_token is None:
        message = "The tokenizer has no token that ends a text. Is this a model that writes text?"
        raise JobFailure("invalid_model", message)
    settings: dict[str, Any] = {}
    if (path := folder / "generation_config.json").exists():
        settings = json.loads(path.read_bytes())
    text_config, template = config.get_text_config(), tokenizer.chat_template
    stops = settings.get("eos_token_id") or getattr(text_config, "eos_token_id", None) or []
    return ChatInputs(
        tokenizer=json.loads(backend.to_str()),
        special_tokens={
            k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)
        },
        template=template.get("default") if isinstance(template, dict) else template,
        stop_ids=[*np.ravel(stops).tolist(), tokenizer.eos_token_id],
        context_length=getattr(text_config, "max_position_embeddings", None) or 2**20,
    )


def _settle_stops(inputs: ChatInputs, template: Template) -> None:
    try:
        end = template.backend.token_to_id(template.end_of_turn)
        # A model that was trained on its template stops at that token. A base model does not, and
        # the rows for the template's tokens in its embeddings are often still as they were drawn.
        inputs.untrained_ids = [] if end in inputs.stop_ids else template.markers()
    except Unwritable as error:
        message = f"The chat template does not work: {error}. Give another model.chat_template."
        raise JobFailure("invalid_model", message) from error
    inputs.stop_ids = list(dict.fromkeys([end, *inputs.stop_ids]))


def _has_chats(upload: LocalDataset, names: list[str]) -> bool:
    return any(column.format for column in upload.manifest.columns if column.name in names)


def _named(chosen: np.ndarray, what: str) -> str:
    numbers = np.flatnonzero(chosen) + 1
    shown = ", ".join(map(str, numbers[:_ROWS_NAMED])) + ", ..." * (len(numbers) > _ROWS_NAMED)
    return f"{len(numbers):,} of the {len(chosen):,} {what} (row {shown})"


def _hashes(subset: Subset) -> np.ndarray:
    assert isinstance(subset.dataset, TokenDataset)
    rows = map(subset.dataset.rows.sequences, subset.indices.tolist())
    return np.array([hash(tuple(each.ids.tobytes() for each in row)) for row in rows])


def _preview(rows: TokenRows, train: Subset, template: Template, max_length: int) -> Preview:
    def spans(sequence: Sequence) -> list[Span]:
        runs = groupby(zip(sequence.scored, sequence.ids, strict=True), key=lambda pair: pair[0])
        decode = partial(template.backend.decode, skip_special_tokens=False)
        return [Span(text=decode([n for _, n in run]), scored=bool(is_on)) for is_on, run in runs]

    shown = train.indices[:_ROWS_PREVIEWED].tolist()
    return Preview(
        rows=[spans(sequence) for row in shown for sequence in rows.sequences(row)],
        tokens=int(rows.token_counts.sum()),
        scored_tokens=int(rows.scored_counts.sum()),
        longest=int(rows.full_lengths.max()),
        max_length=max_length,
        too_long=int((rows.full_lengths > max_length).sum()),
    )
