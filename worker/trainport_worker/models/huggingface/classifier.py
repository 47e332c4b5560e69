"""Classifiers of text or images."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainport.metadata import TokenInputs
from trainport.spec import LoraSpec
from trainport_worker.models.huggingface.base import HubModel
from trainport_worker.models.huggingface.drawing import initialize
from trainport_worker.runtime import hub


class HubClassifier(HubModel):
    names = ("huggingface",)

    def build(self) -> nn.Module:
        if isinstance(lora := self.metadata.model.lora, LoraSpec):
            model = self.load_with_adapter(lora)
        elif self.setting.has_saved_state:
            model = self.build_empty()
            self.reseed()  # The saved state may be for another head.
            head = set(self._head_parts(model))
            names = [name for name in model.state_dict() if name.partition(".")[0] in head]
            initialize(model, names, torch.float32)
        else:
            model = self.load_pretrained()[0]
        # Hooks and not a wrapper, so that the weights keep the names that transformers knows.
        is_text = isinstance(self.metadata.inputs, TokenInputs)
        names = ["input_ids", "attention_mask"] if is_text else ["pixel_values"]
        model.register_forward_pre_hook(
            lambda _, args, kwargs: ((), dict(zip(names, args, strict=True))), with_kwargs=True
        )
        model.register_forward_hook(lambda _, args, output: output.logits)
        return model

    def head(self) -> tuple[str, nn.Module]:
        name, layer = super().head()
        if self.adapter:  # As it is called in the adapter's file.
            name = "base_model.model." + name.replace(".modules_to_save.default", "")
        return name, layer

    def freeze(self) -> None:
        body: Any = self.module.base_model
        body.requires_grad_(False)
        self.head()[1].requires_grad_(True)

    def architecture(self) -> tuple[Any, Any]:
        transformers, metadata = hub.require("transformers"), self.metadata
        labels = metadata.classes if metadata.classes and metadata.outputs > 1 else ["output"]
        settings = {
            key: value
            for key, value in (metadata.config or {}).items()
            if key not in ("label2id", "num_labels", "problem_type")
        }
        if metadata.task == "multilabel":  # A pipeline then takes each label's sigmoid.
            settings["problem_type"] = "multi_label_classification"
        config = hub.configure(settings | {"id2label": dict(enumerate(map(str, labels)))})
        if not isinstance(metadata.inputs, TokenInputs):
            return transformers.AutoModelForImageClassification, config
        # A block that is computed again would add to a decoder's cache twice.
        config.use_cache = config.get_text_config().use_cache = False
        # A decoder finds each row's last token by it, and a composite one looks in `text_config`.
        config.pad_token_id = config.get_text_config().pad_token_id = metadata.inputs.pad_id
        return transformers.AutoModelForSequenceClassification, config

    def adapter_options(self, model: Any, fresh: list[str]) -> dict[str, Any]:
        """The head is trained whole, and so is any layer that the repository has no weights for."""
        head = self._head_parts(model)
        layers = {name.rpartition(".")[0] for name in fresh if name.split(".")[0] not in head}
        is_text = isinstance(self.metadata.inputs, TokenInputs)
        return {
            "modules_to_save": [*head, *sorted(layers)],
            "task_type": "SEQ_CLS" if is_text else None,
        }

    def save_preprocessing(self, model: Any, folder: Path) -> None:
        repository = hub.locate(self.metadata.model, self.setting.data_root, weights=False)
        if isinstance(self.metadata.inputs, TokenInputs):
            hub.read_tokenizer(repository).save_pretrained(folder)
        else:
            shutil.copy(repository / "preprocessor_config.json", folder)

    @staticmethod
    def _head_parts(model: Any) -> list[str]:
        others = (pair for pair in model.named_children() if pair[1] is not model.base_model)
        return [name for name, part in others if [*part.parameters()]]
