"""Who rated what."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from trainport.catalogue import GROWING_MODELS
from trainport.memo import once_for_each
from trainport.metadata import RatingInputs
from trainport_worker.data.dataset import Feed, Store
from trainport_worker.data.tables.unknown import unknown_share, warn_of_unknown
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.hardware import Hardware


def fit(training_rows: pa.Table, context: Context) -> RatingInputs:
    user, item = str(context.spec.dataset.user), str(context.spec.dataset.item)
    users, items = (
        training_rows[name].cast(pa.string()).drop_null().unique().to_pylist()
        for name in (user, item)
    )
    return RatingInputs(user_column=user, item_column=item, users=users, items=items)


def inherit(inputs: RatingInputs, training_rows: pa.Table, context: Context) -> RatingInputs:
    if context.spec.model.name not in GROWING_MODELS:
        known = {inputs.user_column: inputs.users, inputs.item_column: inputs.items}
        warn_of_unknown({n: unknown_share(training_rows[n], known[n]) for n in known}, context)
        return inputs
    own = fit(training_rows, context)
    own.users = list(dict.fromkeys(inputs.users + own.users))
    own.items = list(dict.fromkeys(inputs.items + own.items))
    return own


def encode(table: pa.Table, inputs: RatingInputs) -> list[np.ndarray]:
    users, items = _known(inputs)
    return [_places(table[inputs.user_column], users), _places(table[inputs.item_column], items)]


@once_for_each
def _known(inputs: RatingInputs) -> tuple[pa.Array, pa.Array]:
    return pa.array(inputs.users, pa.string()), pa.array(inputs.items, pa.string())


def _places(column: pa.ChunkedArray, known: pa.Array) -> np.ndarray:
    places = pc.index_in(column.cast(pa.string()), known)
    return np.asarray(places.fill_null(-1).to_numpy(), dtype=np.int64) + 1


class RatingFeed(Feed):
    def __init__(self, arrays: list[Tensor], inputs: RatingInputs, hardware: Hardware) -> None:
        self._stores = [Store(array, hardware) for array in arrays]

    def take(self, indices: Tensor, *, training: bool) -> tuple[Tensor, ...]:
        return tuple(store.take(indices) for store in self._stores)


feed = RatingFeed
