"""Completes a job's `model`, and fits its images to it."""

import math
from itertools import pairwise

from trainport.catalogue import (
    DEFAULT_MODELS,
    MODELS,
    PRETRAINED_IMAGE_SIZES,
    TORCHVISION_MODELS,
    UNMIRRORED_SETS,
    USUAL_IMAGE_SIZE,
)
from trainport.defaults.custom import resolve_code
from trainport.defaults.parts import Data, given, refuse_other_options
from trainport.refusal import Refusal, suggest
from trainport.resources import ModelInfo
from trainport.spec import DatasetSpec, LoraSpec, ModelSpec

# Photographs are scaled down to this for the small models, which gain nothing from more.
_LARGEST_DEFAULT_FOR_SMALL_MODELS = 64
MAX_DENSE_PARAMETERS = 2**32
_EXAMPLE_REPOS = {
    "huggingface": "distilbert/distilbert-base-uncased",
    "timm": "timm/resnet18.a1_in1k",
}


def resolve_model(model: ModelSpec | None, data: Data, *, inherits_weights: bool) -> ModelSpec:
    is_language = data.target in ("text", "pair")
    if is_language and (model is None or model.name != "huggingface"):
        raise Refusal(
            "model",
            'This data is for a language model. Name one, as in {"name": "huggingface", "repo": '
            '"HuggingFaceTB/SmolLM2-135M-Instruct", "lora": true}.',
        )
    if model is None:
        is_synthetic = data.spec.name == "synthetic"
        model = ModelSpec(name="linear" if is_synthetic else DEFAULT_MODELS[data.kind])
    info = MODELS.get(model.name)
    if info is None:
        advice = suggest(model.name, MODELS)
        if model.name.startswith("timm/"):
            advice = f'For this one, give {{"name": "timm", "repo": "{model.name}"}}.'
        elif "/" in model.name or not advice.startswith("Did you mean"):
            advice += (
                ' For one from the Hugging Face Hub, give {"name": "huggingface", "repo": ...}.'
            )
        raise Refusal("model.name", f"There is no model {model.name!r}. {advice}")
    if not _takes(info, data):
        fitting = [other.name for other in MODELS.values() if _takes(other, data)]
        problem = f"takes {' or '.join(info.inputs)}, and this dataset gives {data.kind}."
        if len(data.row_shape) > 1 and info.min_image_size:
            problem = _wanted_shape(info, data)
        raise Refusal("model.name", f"{info.name} {problem} {suggest('', fitting)}")
    refuse_other_options("model", model, ["name", *info.options], info.name)
    model = ModelSpec.model_validate(info.options | given(model))
    if model.name == "custom":
        return resolve_code("model", model)
    if "repo" in info.options and not model.repo:
        raise Refusal("model.repo", f"Name a repository, such as {_EXAMPLE_REPOS[model.name]}.")
    if model.name == "huggingface" and str(model.repo).startswith("timm/"):
        raise Refusal("model.name", "This repository is one of timm's. Set this to timm.")
    if "flip_average" in info.options:
        model = _with_stages(model, data)
    if model.freeze and model.weights == "none" and not inherits_weights:
        raise Refusal("model.freeze", "This would keep random weights. Give model.weights too.")
    return _with_adapter(model, is_language=is_language)


def _with_stages(model: ModelSpec, data: Data) -> ModelSpec:
    side, stages = (
        fit_image_size(data, model).image_size or data.image_size,
        len(model.hidden or ()),
    )
    if side and side <= 2**stages:
        raise Refusal(
            "model.hidden",
            f"Each of the {stages} stages halves the images, so they need a side above "
            f"{2**stages}, and have {side}. Give fewer stages, or a larger dataset.image_size.",
        )
    if model.flip_average is not None:
        return model
    is_mirrored = _is_augmented(data, model) and data.spec.name not in UNMIRRORED_SETS
    return model.model_copy(update={"flip_average": is_mirrored})


def _is_augmented(data: Data, model: ModelSpec) -> bool:
    usual = MODELS[model.name].defaults.get("dataset", {}).get("augment", False)
    return data.kind == "images" and (usual if data.spec.augment is None else data.spec.augment)


def _with_adapter(model: ModelSpec, *, is_language: bool) -> ModelSpec:
    if model.freeze and (model.lora or is_language):
        advice = "Remove it, or lora." if model.lora else "Use model.lora to train fewer weights."
        raise Refusal("model.freeze", f"This trains only a classifier's head. {advice}")
    if model.chat_template and not is_language:
        raise Refusal("model.chat_template", "This is for a language model. Remove it.")
    if model.quantize and not model.lora:
        raise Refusal("model.quantize", "Quantised weights cannot be trained. Add model.lora.")
    lora = LoraSpec() if model.lora is True else model.lora or None
    if lora:
        lora = lora.model_copy(update={"alpha": lora.alpha or 2 * lora.rank})
    return model.model_copy(update={"lora": lora})


def fit_image_size(data: Data, model: ModelSpec) -> DatasetSpec:
    dataset, info = data.spec, MODELS[model.name]
    if data.kind != "images" or data.image_size is None:
        return dataset
    dataset = dataset.model_copy(update={"augment": _is_augmented(data, model)})
    if model.name == "huggingface" and dataset.id:
        dataset = dataset.model_copy(update={"fit": dataset.fit or "crop"})
    if model.repo:  # Its size is in its repository, which only the worker reads.
        return dataset
    if dataset.image_size:
        if not _fits(info, dataset.image_size):
            bound = "exactly" if info.max_image_size else "at least"
            raise Refusal("dataset.image_size", f"{info.name} needs {bound} {info.min_image_size}.")
        return dataset
    if model.weights not in (None, "none"):
        size = PRETRAINED_IMAGE_SIZES.get(model.name, USUAL_IMAGE_SIZE)
    else:
        is_large = model.name in TORCHVISION_MODELS or model.name == "custom"
        largest = USUAL_IMAGE_SIZE if is_large else _LARGEST_DEFAULT_FOR_SMALL_MODELS
        size = max(min(data.image_size, largest), info.min_image_size or 8)
    return dataset.model_copy(update={"image_size": size})


def check_size(model: ModelSpec, data: Data, dataset: DatasetSpec) -> None:
    """The size of a stack of linear layers is the user's to choose, and is known at once."""
    if model.name not in ("linear", "mlp"):
        return
    features = (
        dataset.features if isinstance(dataset.features, int) else len(dataset.features or ())
    )
    # At least so many: a category or a colour image has more inputs.
    inputs = max(features, (dataset.image_size or 1) ** 2, math.prod(data.row_shape))
    widths = [inputs, *(model.hidden or ()), len(data.classes or ()) or 1]
    parameters = sum((before + 1) * after for before, after in pairwise(widths))
    if parameters > MAX_DENSE_PARAMETERS:
        raise Refusal(
            "model.hidden" if model.hidden else "model.name",
            f"This {model.name} has at least {parameters:,} parameters, which take "
            f"{4 * parameters / 1e9:,.0f} GB, and four times that to train with Adam. The limit is "
            f"{MAX_DENSE_PARAMETERS:,}. Make the layers narrower, or the inputs smaller.",
        )


def _takes(info: ModelInfo, data: Data) -> bool:
    if data.kind == "custom":
        return "images" in info.inputs and "repo" not in info.options
    if "repo" in info.options:  # Its preprocessing is for pixels.
        return data.kind in info.inputs
    if data.kind == "arrays" and data.image_size and info.inputs == ["images"]:
        has_channels = data.row_shape[0] == 3 or info.name not in TORCHVISION_MODELS
        return has_channels and _fits(info, data.image_size)
    return data.kind in info.inputs


def _wanted_shape(info: ModelInfo, data: Data) -> str:
    channels = "3" if info.name in TORCHVISION_MODELS else "C"
    side = f"{'exactly' if info.max_image_size else 'at least'} {info.min_image_size}"
    return (
        f"takes an x of the shape (N, {channels}, H, W), with H and W equal and {side}, and this "
        f"one has (N, {', '.join(map(str, data.row_shape))}). Save it so, as x[:, None] or "
        "x.transpose(0, 3, 1, 2) may, or choose another model."
    )


def _fits(info: ModelInfo, size: int) -> bool:
    return (info.min_image_size or 1) <= size <= (info.max_image_size or size)
