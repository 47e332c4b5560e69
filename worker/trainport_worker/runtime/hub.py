"""Repositories of the Hugging Face Hub. Only settings and safetensors weights are ever read."""

import importlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainport.extras import how_to_get
from trainport.language import ChatInputs
from trainport.spec import ModelSpec
from trainport_worker.runtime.data_root import find_folder
from trainport_worker.runtime.errors import JobFailure, is_disk_full, is_out_of_memory

_FILES = ["*.json", "*.jinja", "vocab.txt", "merges.txt", "*.model"]
# Other formats lie in folders, and Mistral's repositories hold all weights again under this name.
_IGNORED_FILES = ["*/*", "consolidated*"]
# Each of these can name code to be fetched and run.
_UNTRUSTED_SETTINGS = ("_", "auto_map", "custom_")
_RETRY_SECONDS = (0.5, 2, 8, 20)
_COMMIT = re.compile("[0-9a-f]{40}")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = {"peft": "llm", "bitsandbytes": "llm", "timm": "timm"}.get(module, "huggingface")
        raise JobFailure(
            "invalid_model",
            f"This worker lacks {how_to_get(extra, where='the worker')}, restart it and resume "
            "the job.",
        ) from error


def locate(model: ModelSpec, data_root: Path | None, *, weights: bool) -> Path:
    """A folder of that name under the data root, or else the repository, downloaded."""
    if folder := find_folder(data_root, str(model.repo)):
        return folder
    hub = require("huggingface_hub")
    _bound_silence(hub)
    with explained(
        f"fetch {model.repo!r}. Check model.repo, model.revision and the network; for a private "
        "or gated repository, start the worker with HF_TOKEN"
    ):
        for seconds in _RETRY_SECONDS:
            try:
                return _download(hub, model, weights)
            except Exception as error:
                if not _may_pass(error):
                    raise
                print(f"The Hub failed ({_one_line(error)}). Trying again in {seconds} s.")
                time.sleep(seconds)
        return _download(hub, model, weights)


def commit_of(folder: Path) -> str | None:
    """The commit that `locate` found. A folder under the data root has none."""
    is_snapshot = folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name)
    return folder.name if is_snapshot else None


def read_config(folder: Path) -> dict[str, Any]:
    with explained("read the repository's config.json"):
        config: dict[str, Any] = json.loads(
            (folder / "config.json").read_bytes(), object_hook=_trusted
        )
    return config


def check_library(model: ModelSpec, folder: Path) -> None:
    """timm and transformers both keep a `config.json`, and neither reads the other's."""
    config = read_config(folder)
    name = "timm" if "architecture" in config else "huggingface"
    if name != model.name and ("model_type" in config) != (name == "timm"):
        library = "timm" if name == "timm" else "transformers"
        message = f"{model.repo} is a model for {library}. Set model.name to {name}."
        raise JobFailure("invalid_model", message)


def configure(settings: dict[str, Any]) -> Any:
    """transformers' own object for the settings of a `config.json`."""
    transformers = require("transformers")
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise JobFailure(
            "invalid_model",
            f"transformers does not know the model type {settings.get('model_type')!r}, and a "
            "repository's own code is never run. Choose another model.repo.",
        )
    return transformers.AutoConfig.for_model(**settings)


def read_tokenizer(folder: Path) -> Any:
    transformers, config = require("transformers"), configure(read_config(folder))
    with explained("load the repository's tokenizer. Is this a model for text?"):
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )


def chat_tokenizer(inputs: ChatInputs) -> Any:
    """From a model's metadata alone."""
    backend = require("tokenizers").Tokenizer.from_str(json.dumps(inputs.tokenizer))
    return require("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=inputs.template, **inputs.special_tokens
    )


@contextmanager
def explained(attempt: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, JobFailure) or is_disk_full(error) or is_out_of_memory(error):
            raise
        full_stop = "." * attempt[-1].isalnum()
        message = f"The worker could not {attempt}{full_stop} The cause: {_one_line(error)}"
        raise JobFailure("invalid_model", message) from error


def _download(hub: Any, model: ModelSpec, weights: bool) -> Path:
    folder = hub.snapshot_download(
        model.repo,
        revision=model.revision,
        allow_patterns=_FILES + ["*.safetensors"] * weights,
        ignore_patterns=_IGNORED_FILES,
        # Even when offline, some versions would ask the Hub for the files of a commit.
        local_files_only=hub.is_offline_mode(),
    )
    return Path(folder)


def _bound_silence(hub: Any) -> None:
    """The library asks for a repository's files with no timeout, and offers no way to set one."""
    session = hub.get_session()

    def bound(request: Any) -> None:
        limits = request.extensions["timeout"]
        limits |= {name: limits[name] or hub.constants.HF_HUB_DOWNLOAD_TIMEOUT for name in limits}

    hooks = session.event_hooks | {"request": [*session.event_hooks["request"], bound]}
    hub.set_client_factory(lambda: type(session)(event_hooks=hooks, follow_redirects=True))


def _may_pass(error: BaseException | None) -> bool:
    """Whether the Hub was overloaded or out of reach, rather than unwilling."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        # By name, since versions of the library differ in their HTTP client.
        is_cut_off = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
        if is_cut_off or status == 429 or status >= 500:
            return True
        error = error.__cause__
    return False


def _trusted(settings: dict[str, Any]) -> dict[str, Any]:
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise JobFailure(
            "invalid_model",
            f"The repository's weights are quantised{f' ({method!s:.50})' * bool(method)}, and "
            "those cannot be trained. Give the repository of the model that they were made from; "
            "model.quantize quantises that for LoRA.",
        )
    return {
        key: value
        for key, value in settings.items()
        if not (key.startswith(_UNTRUSTED_SETTINGS) or key.endswith("_implementation"))
    }


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:500]
