"""A trained model in the forms that other programs load."""

import importlib
import tarfile

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainport.metadata import (
    CustomInputs,
    InputTensor,
    InteractionInputs,
    ModelMetadata,
    NgramInputs,
    RatingInputs,
    TokenInputs,
)
from trainport_worker.models.huggingface.base import HubModel
from trainport_worker.models.model import Model
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.messages import ModelRequest

_MAX_BYTES = 2**31 - 2**24  # What one protobuf message holds.
_TOLERANCE = 1e-3


def export_merged(model: Model, request: ModelRequest) -> None:
    """A tar of what `from_pretrained` loads, with any adapter folded into the weights."""
    assert isinstance(model, HubModel)
    folder = request.result.with_name("merged")
    model.merge()
    model.save_pretrained(folder)
    with tarfile.open(request.result, "w") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
            path.unlink()


def export_onnx(trained: Model, request: ModelRequest) -> None:
    """It is handed over only if onnxruntime agrees with torch."""
    if isinstance(trained, HubModel):
        trained.merge()
    model, metadata, path = trained.as_called(), trained.metadata, request.result
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > _MAX_BYTES:
        raise JobFailure("invalid_model", "One ONNX file holds 2 GB at most. Use the safetensors.")
    if isinstance(metadata.inputs, CustomInputs):
        traced, other = (_like(metadata.inputs, rows) for rows in (2, 3))
    else:
        # Other sizes than were traced, so that a size that got fixed is caught.
        traced, other = _examples(metadata, rows=2, length=5), _examples(metadata, rows=3, length=7)
    has_length = metadata.inputs.kind in ("ngrams", "tokens", "interactions")
    axes = {0: "rows"} | ({1: "length"} if has_length else {})
    module = _Positional(model).eval()
    ours = module(list(other.values()))
    torch.onnx.export(
        module,
        (list(traced.values()),),
        path,
        input_names=list(traced),
        output_names=[f"outputs_{n}" for n in range(len(ours))] if ours[1:] else ["outputs"],
        dynamic_shapes=([axes for _ in traced],),
        dynamo=True,
        external_data=False,
        verbose=False,
    )
    session = importlib.import_module("onnxruntime").InferenceSession(path)
    used = {each.name: other[each.name].numpy() for each in session.get_inputs()}
    for theirs, own in zip(session.run(None, used), ours, strict=True):
        gap = (torch.from_numpy(theirs).double() - own.double()).abs().max().item()
        if not gap <= _TOLERANCE * max(1, own.double().abs().max().item()):
            raise JobFailure(
                "invalid_model",
                f"The ONNX model's outputs differ from torch's by {gap:.3g}. Use the safetensors.",
            )


class _Positional(nn.Module):
    """Gives every model one signature, whatever its own arguments and outputs are."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    # A list, since torch 2.9 cannot export `*inputs` with sizes that vary.
    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.model(*inputs)) if isinstance(leaf, Tensor)]


def _like(inputs: CustomInputs, rows: int) -> dict[str, Tensor]:
    def example(tensor: InputTensor) -> Tensor:
        shape, dtype = (rows, *tensor.shape), getattr(torch, tensor.dtype)
        # Ones are valid as ids, as lengths and as a mask.
        return (torch.rand if dtype.is_floating_point else torch.ones)(shape, dtype=dtype)

    return {tensor.name: example(tensor) for tensor in inputs.tensors}


def _examples(metadata: ModelMetadata, rows: int, length: int) -> dict[str, Tensor]:
    match metadata.inputs:
        case NgramInputs(vocabulary=vocabulary):
            ids = torch.randint(1 + len(vocabulary), (rows, length))
            return {"ids": ids, "weights": torch.rand(rows, length)}
        case TokenInputs():
            ids = torch.randint((metadata.config or {}).get("vocab_size", 2), (rows, length))
            mask = torch.arange(length) < length - torch.arange(rows).unsqueeze(1)
            return {"input_ids": ids, "attention_mask": mask.long()}
        case InteractionInputs(items=items):
            history = torch.randint(1 + len(items), (rows, length))
            return {"history": history, "strengths": torch.rand(rows, length)}
        case RatingInputs(users=users, items=items):
            return {
                "users": torch.randint(1 + len(users), (rows,)),
                "items": torch.randint(1 + len(items), (rows,)),
            }
    return {"inputs": torch.randn(rows, *metadata.shape)}
