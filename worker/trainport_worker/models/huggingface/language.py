"""Causal language models."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainport.defaults.parts import some
from trainport.language import ChatInputs
from trainport.spec import LoraSpec
from trainport_worker.models.huggingface.base import HubModel
from trainport_worker.models.huggingface.scoring import TokenScorer
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure


class LanguageModel(HubModel):
    names = ("huggingface:chat",)

    def build(self) -> nn.Module:
        if isinstance(lora := self.metadata.model.lora, LoraSpec):
            return self.load_with_adapter(lora)
        is_replaced = self.setting.has_saved_state
        model: nn.Module = self.build_empty() if is_replaced else self.load_pretrained()[0]
        return model

    @cached_property
    def scorer(self) -> TokenScorer:
        return TokenScorer(self.module, in_one_call=self.setting.mapped)

    def as_called(self) -> nn.Module:
        return self.scorer

    def load_pretrained(self) -> tuple[Any, list[str]]:
        model, fresh = super().load_pretrained()
        if fresh:
            raise JobFailure(
                "invalid_model",
                f"The repository lacks {some(fresh)}, so it is no language model that writes text. "
                "Choose another model.repo, or give dataset.target to train a classifier.",
            )
        return model, fresh

    def decays(self, name: str) -> bool:
        """Not norms and biases, nor the rows of new tokens, which hold whole embeddings."""
        return self.module.get_parameter(name).dim() > 1 and "trainable_tokens" not in name

    def saved_state(self) -> dict[str, Tensor]:
        state = super().saved_state()
        return {name: tensor for name, tensor in state.items() if name not in self._tied}

    def load_saved_state(self, state: dict[str, Tensor]) -> None:
        super().load_saved_state(state | {name: state[twin] for name, twin in self._tied.items()})

    def architecture(self) -> tuple[Any, Any]:
        config = hub.configure(self.metadata.config or {})
        return hub.require("transformers").AutoModelForCausalLM, config

    def adapter_options(self, model: Any, fresh: list[str]) -> dict[str, Any]:
        """No adapter of the linear layers can teach a token whose embedding was never trained."""
        options: dict[str, Any] = {"task_type": "CAUSAL_LM"}
        if ids := self._inputs.untrained_ids:
            reads, writes = model.get_input_embeddings(), model.get_output_embeddings()
            tables = [reads] if reads.weight is writes.weight else [reads, writes]
            names = [name for name, layer in model.named_modules() if layer in tables]
            options["trainable_token_indices"] = dict.fromkeys(names, ids)
        return options

    def save_preprocessing(self, model: Any, folder: Path) -> None:
        tokenizer = hub.chat_tokenizer(self._inputs)
        tokenizer.model_max_length = self._inputs.context_length
        # Some servers look for the end of a turn here, and some in the generation's settings.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self._inputs.stop_ids[0])
        tokenizer.save_pretrained(folder)
        model.generation_config.eos_token_id = self._inputs.stop_ids

    @property
    def _inputs(self) -> ChatInputs:
        assert isinstance(self.metadata.inputs, ChatInputs)
        return self.metadata.inputs

    @cached_property
    def _tied(self) -> dict[str, str]:
        """The names that are not saved, each with the name under which its tensor is."""
        if self.adapter:
            return {}
        first = {weights: name for name, weights in self.module.named_parameters()}
        every = self.module.named_parameters(remove_duplicate=False)
        return {name: first[weights] for name, weights in every if first[weights] != name}
