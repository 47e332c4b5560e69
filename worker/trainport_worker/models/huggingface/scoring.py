"""The log-probabilities of a packed row's scored tokens, with no work and no memory for the rest.

Every layer but attention treats each token by itself, so it runs on the packed row as it is.
Attention gathers each sequence's path through the row and runs the ordinary causal kernel on it.
No mask over the whole row is made, so the cost does not grow with its square.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainport_worker.runtime import hub

MAX_LOGITS_AT_ONCE = 2**26
_ATTENTION = "trainport_packed"


class Scores(NamedTuple):
    log_probabilities: Tensor
    hits: Tensor
    """Whether the token is the model's first choice. Not measured in training."""


class TokenScorer(nn.Module):
    """Takes the arguments of `data.chats.packing.Packed`."""

    def __init__(self, model: Any, *, in_one_call: bool = False) -> None:
        """Sharded ranks must call the body equally often, whatever their rows' lengths."""
        super().__init__()
        self._in_one_call = in_one_call
        self.model = model
        self.packs = False
        self._own_attention = model.config._attn_implementation
        self._chunk = max(1, MAX_LOGITS_AT_ONCE // len(model.get_output_embeddings().weight))
        # The model with its body taken out: it scales or caps its logits in whatever way it does.
        head = copy.copy(model)
        head._modules = model._modules | {model.base_model_prefix: _NoBody()}
        self._head = partial(type(model).forward, head)

    def use_packing(self, packs: bool) -> None:
        """Without it, the same paths go through the model's own attention as padded batches."""
        hub.require("transformers").AttentionInterface.register(_ATTENTION, _attend_along_paths)
        self.packs = packs
        self.model.set_attn_implementation(_ATTENTION if packs else self._own_attention)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        predictors: Tensor,
        labels: Tensor,
        places: Tensor,
        *paths: Tensor,
    ) -> Scores:
        body = self.model.base_model
        if self.packs:
            row = {"input_ids": ids[None], "position_ids": positions[None]}
            hidden = body(**row, use_cache=False, packed_paths=(places, paths))[0].squeeze(0)
        else:
            padded = self._run_padded([ids[group] for group in paths])
            hidden = torch.cat([each.flatten(0, 1) for each in padded])
            predictors = places[predictors]
        chunks = hidden.index_select(0, predictors).split(self._chunk), labels.split(self._chunk)
        *earlier, last = zip(*chunks, strict=True)
        # Only the last chunk's logits are kept. The backward pass makes the others again.
        scores = [checkpoint(self._score, *chunk, use_reentrant=False) for chunk in earlier]
        return Scores(*map(torch.cat, zip(*scores, self._score(*last), strict=True)))

    def _run_padded(self, groups: list[Tensor]) -> list[Tensor]:
        """No token of a causal model sees the padding on its right."""
        body = self.model.base_model
        if not self._in_one_call:
            return [body(input_ids=group, use_cache=False)[0] for group in groups]
        longest = max(group.shape[1] for group in groups)
        rows = torch.cat([F.pad(group, (0, longest - group.shape[1])) for group in groups])
        hidden = body(input_ids=rows, use_cache=False)[0].split([len(group) for group in groups])
        return [each[:, : group.shape[1]] for each, group in zip(hidden, groups, strict=True)]

    def _score(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._head(inputs_embeds=hidden[None])[0].squeeze(0).float()
        hits = torch.zeros_like(labels).bool() if self.training else logits.argmax(1) == labels
        return -F.cross_entropy(logits, labels, reduction="none"), hits


class _NoBody(nn.Module):
    @property
    def decoder(self) -> nn.Module:
        """Some models call their body's inner part."""
        return self

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_BodyOutput":
        return _BodyOutput(inputs_embeds)


class _BodyOutput:
    """It stands for any of transformers' output classes."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


def _attend_along_paths(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_paths: tuple[Tensor, tuple[Tensor, ...]],
    **options: Any,
) -> tuple[Tensor, None]:
    """As transformers' attention functions, from (1, heads, row, size) to (1, row, heads, size)."""
    attend = hub.require("transformers").AttentionInterface()["sdpa"]
    (places, paths), window = packed_paths, options.get("sliding_window")
    by_token, outputs = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)], []
    for group in paths:
        length, mask = group.shape[1], None
        if window and length > window:
            mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=group.device)
            mask = mask.tril().triu(1 - window)
        gathered = (
            each.index_select(0, group.flatten()).unflatten(0, group.shape).transpose(1, 2)
            for each in by_token
        )
        outputs.append(attend(module, *gathered, mask, **options)[0].flatten(0, 1))
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return joined.index_select(0, places)[None], None
