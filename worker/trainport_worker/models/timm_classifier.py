"""timm's models, from a repository's `config.json` and `model.safetensors`."""

from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from trainport_worker.models.model import Model, PublishedModel
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure


class TimmClassifier(PublishedModel):
    names = ("timm",)
    may_skip_parameters = True

    def build(self) -> nn.Module:
        """Not through timm's own loader, which takes pickles and lets missing weights pass."""
        timm, config = hub.require("timm"), self.metadata.config or {}
        name, (channels, *size) = str(config.get("architecture")), self.metadata.shape
        if not timm.is_model(name) or "." in name:
            raise JobFailure(
                "invalid_model",
                f"timm {timm.__version__} does not know the architecture {name!r:.100}, and a "
                "repository's own code is never run. Upgrade timm, or choose another model.repo.",
            )
        with hub.explained("make this model from the repository's config.json"):
            given = (config.get("model_args") or {}).items()
            # These could name other weights to fetch.
            options = {key: value for key, value in given if "pretrained" not in key}
            options |= {"num_classes": self.metadata.outputs, "in_chans": channels}
            model: nn.Module = timm.models.model_entrypoint(name)(
                pretrained=False,
                pretrained_cfg_overlay={"input_size": (channels, *size)},
                **options,
            )
        return model

    def pretrained_state(self) -> dict[str, Tensor]:
        folder = hub.locate(self.metadata.model, self.setting.data_root, weights=True)
        with hub.explained("read the repository's model.safetensors. Other formats are not read"):
            published = load_file(folder / "model.safetensors")
        # A distilled model has a second head, which is replaced along with the first.
        own, heads = self.module.state_dict(), tuple(f"{name}." for name, _ in self._heads()[:-1])
        return published | {
            name: fresh
            for name, fresh in own.items()
            if name.startswith(heads)
            and (name not in published or published[name].shape != fresh.shape)
        }

    def head(self) -> tuple[str, nn.Module]:
        return self._heads()[-1]

    def freeze(self) -> None:
        self.module.requires_grad_(False)
        for _, layer in self._heads():
            layer.requires_grad_(True)

    def _heads(self) -> list[tuple[str, nn.Module]]:
        model: Any = self.module
        found = model.get_classifier()
        parts = set(nn.ModuleList(found if isinstance(found, tuple) else [found]).modules())
        return [
            (name, layer)
            for name, layer in model.named_modules()
            if layer in parts and isinstance(layer, nn.Linear | nn.Conv2d)
        ] or [Model.head(self)]
