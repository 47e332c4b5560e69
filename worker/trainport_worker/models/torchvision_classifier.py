"""Every classifier of torchvision's, by its name there."""

from typing import Any

from torch import Tensor, hub, nn
from torchvision.models import get_model, get_model_weights

from trainport.catalogue import INCEPTION_MODELS, TORCHVISION_MODELS
from trainport_worker.models.model import Model
from trainport_worker.runtime.errors import JobFailure, bounded_silence, is_disk_full


class TorchvisionClassifier(Model):
    names = TORCHVISION_MODELS

    def build(self) -> nn.Module:
        name = self.metadata.model.name
        # Their auxiliary heads would make the output a tuple in training.
        options = {"aux_logits": False, "init_weights": True} if name in INCEPTION_MODELS else {}
        model: nn.Module = get_model(name, num_classes=self.metadata.outputs, **options)
        return model

    def pretrained_state(self) -> dict[str, Tensor] | None:
        if self.metadata.model.weights != "imagenet":
            return None
        name = self.metadata.model.name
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


def imagenet_weights(name: str) -> Any:
    # The default weights of this one are for another size than the model has without them.
    return get_model_weights(name)["IMAGENET1K_SWAG_LINEAR_V1" if name == "vit_h_14" else "DEFAULT"]
