"""The interface of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from trainport.defaults.parts import some
from trainport.metadata import ModelMetadata
from trainport_worker.models.cpu_convolutions import spare_multiplications
from trainport_worker.models.frozen import Frozen
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.registry import Kind
from trainport_worker.runtime.seeds import seed_python
from trainport_worker.runtime.workspace import Workspace

CPU = torch.device("cpu")
_TABLES = nn.Embedding | nn.EmbeddingBag


@dataclass(frozen=True)
class Setting:
    """Where, and for what, a model is built."""

    seed: int
    workspace: Workspace | None = None
    data_root: Path | None = None
    device: torch.device = CPU
    precision: str = "fp32"
    warn: Callable[[str, str], None] = print
    has_saved_state: bool = False
    """The weights that it is built with will be replaced."""
    merges: bool = False
    """It is for an export with the adapter folded in."""
    mapped: bool = False
    """Its weights may stay in their files, since each rank will read only some rows of them."""
    weightless: bool = False
    """It is built on the meta device, only to be measured, so nothing is fetched or loaded."""


class Model(Kind, ABC):
    """A network, and all that training must know of it beyond `forward`."""

    may_skip_parameters = False
    """Whether a forward pass may leave some of the trained parameters unused."""
    runs_users_code = False
    drawn: Collection[str] = ()
    """Of a model that starts from trained weights, the names of those that start at random."""
    hidden_rms: float | None = None
    """The size that Muon holds the hidden matrices at, where only their direction counts."""

    def __init__(self, metadata: ModelMetadata, setting: Setting) -> None:
        self.metadata = metadata
        self.setting = setting
        self.reseed()
        self.module = self.build()
        """Plain and unwrapped, so that its weights keep their names."""

    @classmethod
    def describe(cls, metadata: ModelMetadata, context: Context) -> None:
        """Add to a new job's metadata what `build` needs beyond the spec and the data."""

    @abstractmethod
    def build(self) -> nn.Module:
        """Weights that are not loaded are drawn from the global generators."""

    def pretrained_state(self) -> dict[str, Tensor] | None:
        """Published weights to start from."""
        return None

    def fit_to_data(self, sample: Callable[[int], tuple[Tensor, ...]]) -> bool:
        """Set a fresh model's buffers from the inputs of so many rows, and say if it did."""
        return False

    def as_called(self) -> nn.Module:
        """The module as one that takes a batch's inputs as positional tensors."""
        return Frozen(self.module) if self.metadata.model.freeze else self.module

    def place(self, device: torch.device, *, channels_last: bool) -> None:
        layout = torch.channels_last if channels_last else torch.preserve_format
        self.module.to(device, memory_format=layout)  # type: ignore[call-overload]
        self.adapt_to(device)

    def adapt_to(self, device: torch.device) -> None:
        if device.type == "cpu":
            spare_multiplications(self.module)

    def type_of(self, weights: nn.Parameter) -> torch.dtype:
        """What a parameter is to be kept in, if it still lies in its file."""
        return weights.dtype

    def penalty(self, *inputs: Tensor) -> Tensor | None:
        """A sum over the rows that is minimised along with the loss, and not reported."""
        return None

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.module.named_parameters() if each.requires_grad}

    def decays(self, name: str) -> bool:
        """Whether weight decay applies to this trained parameter."""
        return True

    def hidden_matrices(self) -> set[str]:
        """The names of the matrices and filters that are neither embeddings nor the head's."""
        tables = [layer for layer in self.module.modules() if isinstance(layer, _TABLES)]
        others = {weights for layer in (self.head()[1], *tables) for weights in layer.parameters()}
        return {
            name
            for name, weights in self.module.named_parameters()
            if weights.dim() > 1 and len(weights) > 1 and weights not in others
        }

    def saved_state(self) -> dict[str, Tensor]:
        """What checkpoints and artifacts hold."""
        return self.module.state_dict()

    def load_saved_state(self, state: dict[str, Tensor]) -> None:
        self.module.load_state_dict(state)

    def learnt_part(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A saved state without what it holds of its job's data."""
        return state

    def start_from(self, state: dict[str, Tensor]) -> None:
        """Take a whole saved state as the first weights, before the model is placed."""
        self.load_saved_state(state)

    def require_names(self, stored: Collection[str]) -> None:
        if unfit := sorted(self.saved_state().keys() ^ stored):
            message = f"The stored weights do not fit the model, at {some(unfit)}."
            raise JobFailure("invalid_model", f"{message} Has its code or repository changed?")

    def companions(self, weights: Path) -> list[Path]:
        """More artifacts to go with this file of saved state, written beside it."""
        return []

    def head(self) -> tuple[str, nn.Module]:
        """The last layer that has a weight for each output, and its name."""
        kinds = nn.Linear | nn.Conv2d | nn.Embedding
        layers = [pair for pair in self.module.named_modules() if isinstance(pair[1], kinds)]
        return layers[-1] if layers else ("", self.module)

    def freeze(self) -> None:
        """Train only the head."""
        self.module.requires_grad_(False)
        self.head()[1].requires_grad_(True)

    def reseed(self) -> None:
        torch.default_generator.manual_seed(self.setting.seed)
        seed_python(self.setting.seed)


class PublishedModel(Model):
    """One from `model.repo`. Its metadata records the commit and the `config.json`."""

    @classmethod
    def describe(cls, metadata: ModelMetadata, context: Context) -> None:
        if parent := context.parent:
            metadata.config, revision = parent.config, parent.model.revision
        else:
            metadata.config = hub.read_config(context.repository)
            revision = hub.commit_of(context.repository) or metadata.model.revision
        metadata.model = metadata.model.model_copy(update={"revision": revision})
