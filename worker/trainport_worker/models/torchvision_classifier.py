"""Every classifier of torchvision's, by its name there."""

from typing import Any

from torch import Tensor, hub, nn
from torchvision.models import get_model, get_model_weights

from trainport.metadata import ModelMetadata
from trainport_worker.runtime.errors import JobFailure, bounded_silence, is_disk_full

# Their auxiliary heads would make the output a tuple in training.
_WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")


def build(metadata: ModelMetadata) -> nn.Module:
    name = metadata.model.name
    options = {"aux_logits": False, "init_weights": True} if name in _WITH_AUXILIARY_HEADS else {}
    model: nn.Module = get_model(name, num_classes=metadata.outputs, **options)
    return model


def normalisation(name: str) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation that the ImageNet weights expect."""
    if name in _WITH_AUXILIARY_HEADS:
        # What torchvision's `transform_input` makes of the usual values.
        return [0.5] * 3, [0.5] * 3
    transforms = imagenet_weights(name).transforms()
    return transforms.mean, transforms.std


def imagenet_weights(name: str) -> Any:
    # The default weights of this one are for another size than the model has without them.
    return get_model_weights(name)["IMAGENET1K_SWAG_LINEAR_V1" if name == "vit_h_14" else "DEFAULT"]


def download_imagenet_state(name: str) -> dict[str, Tensor]:
    weights = imagenet_weights(name)
    try:
        # Through the model's own builder, which renames the keys of old files.
        with bounded_silence():
            return dict(get_model(name, weights=weights, progress=False).state_dict())
    except OSError as error:
        if is_disk_full(error):
            raise
        raise JobFailure(
            "invalid_model",
            f"The worker could not download {weights.url} ({error}). Put that file in "
            f"{hub.get_dir()}/checkpoints and resume the job, or send safetensors weights to "
            "POST /v1/files.",
        ) from error
