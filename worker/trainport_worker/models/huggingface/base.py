"""What all models from the Hub share: loading, quantisation, the adapter, and the merged export."""

import os
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainport.defaults.parts import some
from trainport.spec import LoraSpec
from trainport_worker.models.huggingface.drawing import initialize, on_cpu
from trainport_worker.models.huggingface.mapped import StoredWeights
from trainport_worker.models.model import PublishedModel
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.precision import AUTOCAST_TYPES

# A repository that lacks more than this share of the body is for another architecture.
_MAX_FRESH_SHARE = 0.5


class HubModel(PublishedModel):
    """With an adapter, the frozen weights are named by repository and commit, and never saved."""

    may_skip_parameters = True
    adapter: Any = None
    """PEFT's wrapper. Its layers are put into `module` itself, which is what gets called."""

    @abstractmethod
    def architecture(self) -> tuple[Any, Any]:
        """transformers' auto class, and the configuration to give it."""

    @abstractmethod
    def adapter_options(self, model: Any, fresh: list[str]) -> dict[str, Any]:
        """What else PEFT is to train. `fresh` are the weights that the repository lacks."""

    @abstractmethod
    def save_preprocessing(self, model: Any, folder: Path) -> None:
        """The tokenizer or the image processor, as `from_pretrained` finds it."""

    @cached_property
    def repository(self) -> Path:
        return hub.locate(self.metadata.model, self.setting.data_root, weights=True)

    def load_pretrained(self) -> tuple[Any, list[str]]:
        """The repository's model, and the names of the weights that it had to draw at random."""
        (auto_class, config), spec, setting = self.architecture(), self.metadata.model, self.setting
        if setting.weightless:
            return self.build_empty(), []
        dtype = self._frozen_type
        stored = StoredWeights(self.repository) if setting.mapped else None
        options: dict[str, Any] = {"dtype": stored.dtype if stored else dtype}
        if spec.lora and not stored:
            options["device_map"] = {"": setting.device}
        if spec.quantize:
            options["quantization_config"] = _quantization(spec.quantize, dtype)
        with hub.explained("load this kind of model from the repository's safetensors weights"):
            model, loading = auto_class.from_pretrained(
                self.repository,
                config=config,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
                use_safetensors=True,
                **options,
            )
        for layer in model.modules():
            # bitsandbytes would repack these at the first validation, into a form with no gradient.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        self.drawn = fresh = self._account_for_weights(model, loading)
        if stored:
            stored.keep_other_types(model)
        self.reseed()  # So that the draws do not depend on the type that was loaded.
        initialize(model, fresh, dtype)
        return model, fresh

    def build_empty(self) -> Any:
        """With room for its weights, which takes no memory until it is written to."""
        auto_class, config = self.architecture()
        with (
            hub.explained("make this kind of model from the repository's config.json"),
            hub.require("transformers.initialization").no_init_weights(),
        ):
            model = auto_class.from_config(config, dtype=self._frozen_type, trust_remote_code=False)
        model.tie_weights()
        return model

    def load_with_adapter(self, lora: LoraSpec) -> nn.Module:
        peft, spec = hub.require("peft"), self.metadata.model
        model, fresh = self.load_pretrained()
        if spec.quantize and self.setting.merges:
            model = model.dequantize()
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.modules or "all-linear",
            **self.adapter_options(model, fresh),
        )
        with hub.explained("add the adapter. Check model.lora.modules"):
            self.adapter = peft.get_peft_model(model, config)
        config.base_model_name_or_path, config.revision = spec.repo, spec.revision
        trained = [weights for weights in model.parameters() if weights.requires_grad]
        for weights in trained:
            weights.data = weights.data.to(self._frozen_type).float()
        # PEFT has rounded its draws to the type that the base is in.
        self.reseed()
        with on_cpu(trained):
            for layer in model.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.reset_lora_parameters(self.adapter.active_adapter, True)
        module: nn.Module = model
        return module

    def place(self, device: torch.device, *, channels_last: bool) -> None:
        if self.adapter:  # It was loaded there.
            return
        super().place(device, channels_last=channels_last)
        if device.type == "cpu":
            # In their mapped file they are aligned otherwise than on a resume, which BLAS can show.
            for weights in self.module.parameters():
                weights.data = weights.data.clone()

    def adapt_to(self, device: torch.device) -> None:
        if not self.adapter:
            super().adapt_to(device)

    def type_of(self, weights: nn.Parameter) -> torch.dtype:
        if not weights.is_floating_point():
            return weights.dtype
        return torch.float32 if weights.requires_grad else self._frozen_type

    def saved_state(self) -> dict[str, Tensor]:
        if not self.adapter:
            return super().saved_state()
        peft = hub.require("peft")
        return dict(peft.get_peft_model_state_dict(self.adapter, save_embedding_layers=False))

    def load_saved_state(self, state: dict[str, Tensor]) -> None:
        if self.adapter:
            self.require_names(state.keys())
            hub.require("peft").set_peft_model_state_dict(self.adapter, dict(state))
        else:
            super().load_saved_state(state)

    def start_from(self, state: dict[str, Tensor]) -> None:
        if self.adapter or not self.setting.mapped:
            self.load_saved_state(state)
        else:  # They stay in their mapped file.
            for name, own in self.module.state_dict(keep_vars=True).items():
                own.data = state.get(name, own.data)

    def companions(self, weights: Path) -> list[Path]:
        if not self.adapter:
            return []
        os.link(weights, adapter := weights.with_name("adapter_model.safetensors"))
        self.adapter.active_peft_config.save_pretrained(weights.parent)
        return [adapter, weights.with_name("adapter_config.json")]

    def merge(self) -> None:
        """Fold the adapter into the weights, for an export."""
        if self.adapter:
            self.module, self.adapter = self.adapter.merge_and_unload(), None

    def save_pretrained(self, folder: Path) -> None:
        model: Any = self.module
        self.save_preprocessing(model, folder)
        model.save_pretrained(folder)

    @property
    def _frozen_type(self) -> torch.dtype:
        """Only an adapter's base can do with fewer bits."""
        fewer = AUTOCAST_TYPES.get(self.setting.precision)
        return fewer if fewer and self.metadata.model.lora else torch.float32

    def _account_for_weights(self, model: Any, loading: dict[str, Any]) -> list[str]:
        """Name every weight, other than a head's, that stayed random or that found no place."""
        sizes = {name: tensor.numel() for name, tensor in model.state_dict().items()}
        prefix = f"{model.base_model_prefix}." if model.base_model is not model else ""
        body = {name for name in sizes if name.startswith(prefix)}
        unloaded = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
        fresh = sorted(body & unloaded)
        fresh_size, body_size = (sum(sizes[name] for name in names) for names in (fresh, body))
        if fresh_size > _MAX_FRESH_SHARE * body_size:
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
            self.setting.warn(
                "weights_not_loaded",
                f"The repository {' and '.join(findings)}. That is harmless for a pooler; for "
                "other layers, check that its config.json describes its weights.",
            )
        return sorted(unloaded)


def _quantization(name: str, dtype: torch.dtype) -> Any:
    hub.require("bitsandbytes")
    options: dict[str, dict[str, Any]] = {
        # Outliers are picked over a whole micro-batch, so with them one row would affect another.
        "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
        "nf4": {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": dtype,
        },
    }
    heads = ["lm_head", "embed_out", "classifier", "pre_classifier", "score", "pooler"]
    return hub.require("transformers").BitsAndBytesConfig(
        llm_int8_skip_modules=heads, **options[name]
    )
