"""The networks: how each is built, and which of its weights train, decay and are saved."""

from torch import nn

from trainport.metadata import ModelMetadata
from trainport_worker.models.first_weights import load_first_weights
from trainport_worker.models.model import CPU, Model, Setting
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.registry import find_kinds

MODELS = find_kinds(__name__, Model)  # type: ignore[type-abstract]


def model_kind(metadata: ModelMetadata) -> type[Model]:
    """A name may have a class of its own for one kind of inputs, as `name:kind`."""
    name = metadata.model.name
    return MODELS.get(f"{name}:{metadata.inputs.kind}") or MODELS[name]


def initial_model(metadata: ModelMetadata, context: Context, *, sharded: bool = False) -> Model:
    """The model as training first meets it: fresh, pretrained, or taken over from another job."""
    kind, spec, files = model_kind(metadata), context.spec, context.request.files
    kind.describe(metadata, context)
    context.seed_everything(spec.seed)
    setting = Setting(
        seed=spec.seed,
        workspace=context.workspace,
        data_root=context.request.data_root,
        device=CPU if sharded else context.hardware.device,
        precision=spec.precision,
        warn=context.warn,
        has_saved_state=bool(files.checkpoint or files.weights),
        # The check of a user's code runs the whole model.
        mapped=sharded and not spec.runs_code,
    )
    model = kind(metadata, setting)
    if not files.checkpoint:
        load_first_weights(model, context)
    if metadata.model.freeze:
        model.freeze()
        _clear_new_head(model)
    return model


def _clear_new_head(model: Model) -> None:
    """Training would never undo its draws in the directions that the training rows do not span."""
    name, head = model.head()
    if isinstance(head, nn.Linear) and f"{name}.weight" in model.drawn:
        nn.init.zeros_(head.weight)
