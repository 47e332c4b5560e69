"""A user's own `nn.Module`, and the way in which it is called."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainport.metadata import CustomInputs, ModelMetadata, NgramInputs, RatingInputs
from trainport_worker.models.model import Model
from trainport_worker.runtime.errors import JobFailure


class CustomModel(Model):
    names = ("custom",)
    may_skip_parameters = True
    runs_users_code = True

    def build(self) -> nn.Module:
        spec, workspace = self.metadata.model, self.setting.workspace
        assert workspace is not None
        maker = workspace.find("model", spec, _could_be_a_model)
        self.reseed()  # Again, whatever the import drew or seeded.
        model = workspace.call("model", maker, spec.args, _facts(self.metadata))
        if not isinstance(model, nn.Module):
            message = f"model.class gave a {type(model).__name__}. It must give a torch.nn.Module."
            raise JobFailure("invalid_model", message)
        return model

    def as_called(self) -> nn.Module:
        return Calling(self.module, self.metadata)

    def place(self, device: torch.device, *, channels_last: bool) -> None:
        # Users' models count on the usual layout, in `x.view(-1, n)` above all.
        self.module.to(device)

    def adapt_to(self, device: torch.device) -> None:
        """A user's layers stay as they are."""


def _could_be_a_model(kind: type) -> bool:
    return issubclass(kind, nn.Module) and not kind.__name__.endswith("Loss")


def _facts(metadata: ModelMetadata) -> dict[str, Callable[[], Any]]:
    """What only Trainport may know, such as the width of a table once it is encoded."""
    facts: dict[str, Callable[[], Any]] = {
        "num_classes": lambda: len(metadata.classes or ()) or None
    }
    match metadata.inputs:
        case NgramInputs(vocabulary=vocabulary):
            return facts | {"vocab_size": lambda: 1 + len(vocabulary)}
        case RatingInputs(users=users, items=items):
            sizes = {"num_users": lambda: 1 + len(users), "num_items": lambda: 1 + len(items)}
            return facts | sizes
    return facts | {
        "input_shape": lambda: tuple(metadata.shape),
        "in_features": lambda: math.prod(metadata.shape),
        "in_channels": lambda: metadata.shape[0],
    }


class Calling(nn.Module):
    """Takes the tensors one by one, as the loop deals them, and hands them on as the model asks."""

    def __init__(self, model: nn.Module, metadata: ModelMetadata) -> None:
        super().__init__()
        self.model = model
        self._keys: list[str] = []
        self._spread = True
        if isinstance(inputs := metadata.inputs, CustomInputs):
            self._keys = [tensor.name for tensor in inputs.tensors if inputs.form == "dict"]
            self._spread = _accepts(model, inputs)

    def forward(self, *inputs: Tensor) -> Any:
        # Images come channels-last, and then the usual `x.view(-1, n)` would fail.
        inputs = tuple(_plainly_laid_out(tensor) for tensor in inputs)
        if self._keys:
            named = dict(zip(self._keys, inputs, strict=True))
            outputs = self.model(**named) if self._spread else self.model(named)
        else:
            outputs = self.model(*inputs) if self._spread else self.model(inputs)
        # torchvision and transformers wrap their outputs in classes of their own.
        return getattr(outputs, "logits", outputs)


def _accepts(model: nn.Module, inputs: CustomInputs) -> bool:
    """Whether `forward` takes the tensors as separate arguments, rather than as one."""
    names = [tensor.name for tensor in inputs.tensors]
    try:
        signature = inspect.signature(model.forward)
    except ValueError:  # A TorchScript module has none.
        return True
    try:
        signature.bind(**dict.fromkeys(names)) if inputs.form == "dict" else signature.bind(*names)
    except TypeError:
        return inputs.form == "tensor" or len(signature.parameters) != 1
    return True


def _plainly_laid_out(tensor: Tensor) -> Tensor:
    # Not `contiguous`, which leaves the strides of a single channel as they are.
    if tensor.dim() != 4 or tensor.stride() == tuple(
        math.prod(tensor.shape[n:]) for n in (1, 2, 3, 4)
    ):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
