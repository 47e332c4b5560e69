"""Classifiers from the Hugging Face Hub. Only settings and safetensors weights are ever read."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainport.catalogue import USUAL_IMAGE_SIZE
from trainport.metadata import ModelMetadata, TokenInputs
from trainport.spec import ModelSpec
from trainport_worker.runtime.data_root import find_folder
from trainport_worker.runtime.errors import JobFailure, is_disk_full

MAX_TOKENS = 512
_FILES = ["*.json", "*.safetensors", "vocab.txt", "merges.txt", "*.model"]
# Each of these can name code to be fetched and run.
_UNTRUSTED_SETTINGS = ("_", "auto_map", "custom_", "quantization_config")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JobFailure(
            "invalid_model",
            "This worker lacks the huggingface extra. Run `pip install 'trainport[huggingface]'` "
            "in its environment, restart it and resume the job.",
        ) from error


def locate(model: ModelSpec, data_root: Path | None) -> Path:
    """A folder of that name under the data root, or else the repository, downloaded."""
    if folder := find_folder(data_root, str(model.repo)):
        return folder
    hub = require("huggingface_hub")
    with _explained(f"fetch {model.repo!r}. Check model.repo, model.revision and the network"):
        return Path(
            hub.snapshot_download(
                model.repo, revision=model.revision, allow_patterns=_FILES, ignore_patterns="*/*"
            )
        )


def read_config(folder: Path) -> dict[str, Any]:
    with _explained("read the repository's config.json"):
        config: dict[str, Any] = json.loads(
            (folder / "config.json").read_bytes(), object_hook=_trusted
        )
    return config


def read_tokenizer(folder: Path) -> tuple[dict[str, Any], int]:
    """A `tokenizer.json` that truncates to what the model takes, and the id to pad with."""
    transformers, config = require("transformers"), _configure(read_config(folder))
    with _explained("load the repository's tokenizer. Is this a model for text?"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
        positions = getattr(config, "max_position_embeddings", MAX_TOKENS)
        backend.enable_truncation(min(MAX_TOKENS, tokenizer.model_max_length, positions))
        backend.no_padding()
    pad_id = tokenizer.pad_token_id
    return json.loads(backend.to_str()), (tokenizer.eos_token_id or 0) if pad_id is None else pad_id


def image_settings(folder: Path) -> tuple[int, list[float], list[float]]:
    """The size, the mean and the standard deviation that the model was trained with."""
    with _explained("read the repository's preprocessor_config.json. Is this a model for images?"):
        settings = json.loads((folder / "preprocessor_config.json").read_bytes())
        size = settings.get("crop_size") or settings.get("size") or USUAL_IMAGE_SIZE
        if isinstance(size, dict):
            size = size.get("height") or size["shortest_edge"]
    if not settings.get("do_normalize", True):
        return size, [0.0] * 3, [1.0] * 3
    return size, settings.get("image_mean", [0.5] * 3), settings.get("image_std", [0.5] * 3)


def build(metadata: ModelMetadata) -> nn.Module:
    auto_class, config = _architecture(metadata)
    with _explained("make a classifier of this kind of data from the repository"):
        model: nn.Module = auto_class.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    # Hooks and not a wrapper, so that the weights keep the names that transformers knows.
    is_text = isinstance(metadata.inputs, TokenInputs)
    names = ["input_ids", "attention_mask"] if is_text else ["pixel_values"]
    model.register_forward_pre_hook(
        lambda _, args, kwargs: ((), dict(zip(names, args, strict=True))), with_kwargs=True
    )
    model.register_forward_hook(lambda _, args, output: output.logits)
    return model


def pretrained_state(metadata: ModelMetadata, folder: Path) -> dict[str, Tensor]:
    """The repository's weights, with a fresh head where it has none that fits."""
    auto_class, config = _architecture(metadata)
    with _explained("load safetensors weights from the repository"):
        model = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
            use_safetensors=True,
        )
    return dict(model.state_dict())


def _architecture(metadata: ModelMetadata) -> tuple[Any, Any]:
    transformers = require("transformers")
    labels = metadata.classes if metadata.classes and metadata.outputs > 1 else ["output"]
    settings = {
        key: value
        for key, value in (metadata.config or {}).items()
        if key not in ("label2id", "num_labels", "problem_type", "use_cache")
    } | {"id2label": dict(enumerate(map(str, labels)))}
    if isinstance(metadata.inputs, TokenInputs):
        config = _configure(settings | {"pad_token_id": metadata.inputs.pad_id})
        return transformers.AutoModelForSequenceClassification, config
    return transformers.AutoModelForImageClassification, _configure(settings)


def _configure(settings: dict[str, Any]) -> Any:
    transformers = require("transformers")
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise JobFailure(
            "invalid_model",
            f"transformers does not know the model type {settings.get('model_type')!r}, and a "
            "repository's own code is never run. Choose another model.repo.",
        )
    return transformers.AutoConfig.for_model(**settings)


def _trusted(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if not (key.startswith(_UNTRUSTED_SETTINGS) or key.endswith("_implementation"))
    }


@contextmanager
def _explained(attempt: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error) or isinstance(error, MemoryError):
            raise
        cause = " ".join(str(error).split())[:500]
        message = f"The worker could not {attempt}{'.' * attempt[-1].isalnum()} The cause: {cause}"
        raise JobFailure("invalid_model", message) from error
