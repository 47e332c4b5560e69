"""Classifiers from the Hugging Face Hub."""

from typing import Any

import torch
from torch import Tensor, nn

from trainport.defaults.parts import some
from trainport.metadata import TokenInputs
from trainport_worker.models.model import Model
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure

# A repository that lacks more than this share of the body is for another architecture.
_MAX_FRESH_SHARE = 0.5


class HubClassifier(Model):
    names = ("huggingface",)
    may_skip_parameters = True

    @classmethod
    def read_config(cls, context: Context) -> dict[str, Any]:
        return hub.read_config(context.repository)

    def build(self) -> nn.Module:
        auto_class, config = self._architecture()
        with hub.explained("make a classifier of this kind of data from the repository"):
            model: nn.Module = auto_class.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        # Hooks and not a wrapper, so that the weights keep the names that transformers knows.
        is_text = isinstance(self.metadata.inputs, TokenInputs)
        names = ["input_ids", "attention_mask"] if is_text else ["pixel_values"]
        model.register_forward_pre_hook(
            lambda _, args, kwargs: ((), dict(zip(names, args, strict=True))), with_kwargs=True
        )
        model.register_forward_hook(lambda _, args, output: output.logits)
        return model

    def pretrained_state(self, context: Context) -> dict[str, Tensor]:
        """The repository's weights, with a fresh head where it has none that fits."""
        auto_class, config = self._architecture()
        with hub.explained("load safetensors weights from the repository"):
            model, loading = auto_class.from_pretrained(
                context.repository,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
                use_safetensors=True,
            )
        account_for_weights(model, loading, context)
        return dict(model.state_dict())

    def freeze(self) -> None:
        body: Any = self.module.base_model
        body.requires_grad_(False)
        self.head()[1].requires_grad_(True)

    def _architecture(self) -> tuple[Any, Any]:
        transformers, metadata = hub.require("transformers"), self.metadata
        labels = metadata.classes if metadata.classes and metadata.outputs > 1 else ["output"]
        settings = {
            key: value
            for key, value in (metadata.config or {}).items()
            if key not in ("label2id", "num_labels", "problem_type", "use_cache")
        }
        config = hub.configure(settings | {"id2label": dict(enumerate(map(str, labels)))})
        if not isinstance(metadata.inputs, TokenInputs):
            return transformers.AutoModelForImageClassification, config
        # A decoder finds each row's last token by it, and a composite one looks in `text_config`.
        config.pad_token_id = config.get_text_config().pad_token_id = metadata.inputs.pad_id
        return transformers.AutoModelForSequenceClassification, config


def account_for_weights(model: Any, loading: dict[str, Any], context: Context) -> None:
    """Name every weight, other than a head's, that stayed random or that found no place."""
    sizes = {name: tensor.numel() for name, tensor in model.state_dict().items()}
    prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""
    body = {name for name in sizes if name.startswith(prefix)}
    unloaded = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    fresh = sorted(body & unloaded)
    if sum(sizes[name] for name in fresh) > _MAX_FRESH_SHARE * sum(sizes[name] for name in body):
        raise JobFailure(
            "invalid_model",
            f"The repository's weights do not fit its config.json: they lack {some(fresh)}, or "
            "have other shapes there. Choose another model.repo or model.revision.",
        )
    # A repository that holds only a body names its weights without the prefix.
    parts = (prefix, *(f"{name}." for name, _ in model.base_model.named_children()))
    unused = sorted(name for name in loading["unexpected_keys"] if name.startswith(parts))
    findings = [f"lacks {some(fresh)}, which start at random"] * bool(fresh)
    findings += [f"has {some(unused)}, which this model does not use"] * bool(unused)
    if findings:
        context.warn(
            "weights_not_loaded",
            f"The repository {' and '.join(findings)}. That is harmless for a pooler; for other "
            "layers, check that its config.json describes its weights.",
        )
