"""Reads a table of users and items as distinct pairs, and splits those."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainport.defaults.columns import input_columns
from trainport.metadata import InteractionInputs, ModelMetadata
from trainport.ranking import LOG_PREFIX, MAX_VALIDATED_USERS
from trainport_worker.data.dataset import Subset
from trainport_worker.data.interactions.histories import HeldOut, Histories
from trainport_worker.data.interactions.log import Log, Pairs
from trainport_worker.data.source import Data, DataSource
from trainport_worker.data.split import split_keys, split_rows
from trainport_worker.data.tables import describe_columns, ratings, read_columns
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import LocalDataset
from trainport_worker.runtime.once import made_once
from trainport_worker.runtime.seeds import generator

_COLD_SHARE_WORTH_A_WARNING = 0.1
_SPLIT_KEY = ""  # No column has this name.


class Interactions(DataSource):
    names = ("interactions",)

    def load(self) -> Data:
        context = self.context
        folder = made_once(context.request.scratch_dir / "interactions", self._prepare)
        inputs = InteractionInputs.model_validate_json((folder / "inputs").read_bytes())
        whole, train, held_out = (
            Log.from_state(load_file(folder / name)) for name in ("whole", "train", "held_out")
        )
        data = self._data(
            inputs, whole, train, held_out, validates=bool(self.spec.dataset.validation)
        )
        describe_columns(data, context)
        return data

    def evaluation(self, trained: ModelMetadata) -> Data:
        """The upload's new pairs are to be found from the histories that the model has."""
        files, inputs = self.context.request.files, trained.inputs
        assert files.dataset is not None
        assert files.weights is not None
        assert isinstance(inputs, InteractionInputs)
        whole = _log_in(files.weights)
        pairs, users = self._pairs_in(files.dataset, inputs)
        seen = whole.pairs()
        held_out = Log.of(pairs.take(pairs.strengths > 0).without(seen), users)
        data = self._data(inputs, whole, Log.of(seen, users), held_out, validates=True)
        return replace(data, trained=trained)

    def _data(
        self, inputs: InteractionInputs, whole: Log, train: Log, held_out: Log, *, validates: bool
    ) -> Data:
        context, items, liked = self.context, len(inputs.items), train.liked_by_each_user()
        learners = (liked > 1).nonzero().flatten()
        if not len(learners):
            raise JobFailure(
                "invalid_data",
                "No user has two liked items to train on, so nothing tells which items go "
                "together. Check dataset.user, dataset.item and any dataset.min_target, or hold "
                "out less.",
            )
        wanted, counts = held_out.pairs(), held_out.starts.diff()
        known = wanted.take(wanted.items <= items)
        # An item that is only among the held-out pairs has a place too, but nothing is learnt.
        learnt = known.take(train.likers_of_each_item(items)[known.items] > 0)
        scored = self._validated_users(counts, liked, learnt) if validates else learners[:0]
        return Data(
            inputs,
            Subset(Histories(train, whole, items, context), learners),
            Subset(HeldOut(train, Log.of(known, len(inputs.users)), counts, context), scored),
            str(self.spec.task),
            has_fixed_shapes=False,
        )

    def _prepare(self, folder: Path) -> None:
        files = self.context.request.files
        assert files.dataset is not None
        table = self._read(files.dataset)
        inputs = self._with_ids_of(table, self.context.inherited(InteractionInputs))
        own, keys = self._pairs(table, inputs)
        whole = own.plus(_log_in(files.weights).pairs()) if files.weights else own
        # By pairs and not by rows, or a repeat would be on both sides.
        sides = split_rows(own.strengths, self.spec, keys)
        train, held_out = map(own.take, sides)
        if keys is not None and (split := self.spec.dataset.split_by) and split.time:
            # A pair's later repeats must not add to its strength in training.
            is_earlier = table[_SPLIT_KEY].to_numpy() < keys[sides[1]].min().item()
            earlier, _ = self._pairs(table.filter(is_earlier), inputs)
            train = earlier.take(torch.isin(earlier.keys, train.keys, assume_unique=True))
        # What `init_from` knew is trained on too, or its users would be forgotten.
        train, users = train.plus(whole.without(own)), len(inputs.users)
        if files.validation:
            other, users = self._pairs_in(files.validation, inputs)
            held_out = other.without(train)
        held_out = held_out.take(held_out.strengths > 0)
        (folder / "inputs").write_text(inputs.model_dump_json(), encoding="utf-8")
        save_file(Log.of(whole, len(inputs.users)).state(), folder / "whole")
        save_file(Log.of(train, users).state(), folder / "train")
        save_file(Log.of(held_out, users).state(), folder / "held_out")

    def _pairs_in(self, upload: LocalDataset, inputs: InteractionInputs) -> tuple[Pairs, int]:
        """With the number of users. New users and items get places after the known ones."""
        table = self._read(upload)
        wider = self._with_ids_of(table, inputs)
        return self._pairs(table, wider)[0], len(wider.users)

    def _read(self, upload: LocalDataset) -> pa.Table:
        dataset = self.spec.dataset
        user, item = input_columns(dataset)
        table = read_columns(upload, [user, item, *filter(None, [dataset.target])])
        if (keys := split_keys(upload, self.spec)) is not None:
            table = table.append_column(_SPLIT_KEY, pa.array(keys.numpy()))
        return table.filter(pc.and_(table[user].is_valid(), table[item].is_valid()))

    def _with_ids_of(self, table: pa.Table, known: InteractionInputs | None) -> InteractionInputs:
        context = self.context
        found = ratings.inherit(known, table, context) if known else ratings.fit(table, context)
        return InteractionInputs(**dict(found) | {"kind": "interactions"})

    def _pairs(self, table: pa.Table, inputs: InteractionInputs) -> tuple[Pairs, Tensor | None]:
        """A pair's rows add up. With `split_by`, it also gets the earliest of their keys."""
        dataset = self.spec.dataset
        users, items = ratings.encode(table, inputs)
        amounts = np.ones(len(table))
        if dataset.target:
            values = table[dataset.target].cast(pa.float64(), safe=False).to_numpy()
            is_liked = values > 0 if dataset.min_target is None else values >= dataset.min_target
            amounts = np.where(is_liked, values if dataset.min_target is None else 1.0, 0)
        keys, places = np.unique(users << 32 | items, return_inverse=True)
        sums = np.bincount(places, amounts, len(keys))
        usual = np.median(sums[sums > 0]) if sums.any() else 1
        # Bounded, so that no absurd value overflows or vanishes in float32.
        strengths = np.log2(1 + np.clip(sums / usual, 1e-3, 1e6)) * (sums > 0)
        columns = keys >> 32, keys & 2**32 - 1, strengths.astype(np.float32)
        pairs = Pairs(*map(torch.from_numpy, columns))
        if not dataset.split_by:
            return pairs, None
        earliest = np.full(len(keys), np.nan)
        np.fmin.at(earliest, places, table[_SPLIT_KEY].to_numpy())
        return pairs, torch.from_numpy(earliest)

    def _validated_users(self, counts: Tensor, liked: Tensor, learnt: Pairs) -> Tensor:
        """Those with a history to rank from, and something to find."""
        users = ((counts > 0) & (liked > 0)).nonzero().flatten()
        reachable, total = int((liked[learnt.users] > 0).sum()), int(counts.sum())
        if not reachable:
            raise JobFailure(
                "invalid_data",
                "No validation pair is a new, liked item for a user who also trains, so nothing "
                "can be measured. Measure on later choices of the same users among the same items. "
                "In a job, you can also hold out more, or set dataset.validation to 0.",
            )
        if total - reachable > _COLD_SHARE_WORTH_A_WARNING * total:
            cold = int(counts[liked == 0].sum())
            self.context.warn(
                "cold_start",
                f"Of {total:,} validation pairs, {cold:,} are of users with no liked item in "
                f"training, and are left out of the metrics. {total - reachable - cold:,} more are "
                "of items that nobody liked in training, which the model can hardly find.",
            )
        sample = torch.randperm(len(users), generator=generator(self.spec.seed, "validated"))
        return users[sample[:MAX_VALIDATED_USERS].sort().values]


def _log_in(weights: Path) -> Log:
    with safe_open(weights, "pt") as file:
        return Log(*(file.get_tensor(LOG_PREFIX + name) for name in Log._fields))
