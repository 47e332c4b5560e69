"""Loads a model to be served, on its device and in a type that suits it."""

import copy
from dataclasses import replace
from typing import Any

import torch

from trainport.metadata import ModelMetadata
from trainport_worker.models import model_kind
from trainport_worker.models.huggingface import LanguageModel
from trainport_worker.models.model import Model, Setting
from trainport_worker.programs import trained
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.runtime.precision import AUTOCAST_TYPES
from trainport_worker.runtime.serving import LocalLoad
from trainport_worker.runtime.workspace import Workspace


class _OnSharedBase(LanguageModel):
    """Has layers of its own for its adapter, around tensors that the whole process shares.

    So no adapter is ever switched, and one that is dropped leaves nothing behind.
    """

    _base: Any = None

    def load_pretrained(self) -> tuple[Any, list[str]]:
        if _OnSharedBase._base is None:
            _OnSharedBase._base = super().load_pretrained()[0]
        base = _OnSharedBase._base
        # At its first call, an int8 layer moves its scales from its weight into its `state`.
        states = [layer.state for layer in base.modules() if hasattr(layer, "state")]
        shared = {id(each): each for each in (*base.parameters(), *base.buffers(), *states)}
        return copy.deepcopy(base, shared), []


class _SharedBase(_OnSharedBase):
    def build(self) -> Any:
        return self.load_pretrained()[0]


def load_model(order: LocalLoad) -> tuple[Model, Hardware]:
    metadata = trained.read_metadata(order.metadata)
    hardware = CudaHardware(0, print) if order.on_gpu else Hardware()
    setting = Setting(
        seed=trained.seed_of(metadata),
        workspace=Workspace(order.scratch_dir, order.bundles),
        data_root=order.data_root,
        device=hardware.device,
        has_saved_state=order.weights is not None,
    )
    kind = model_kind(metadata)
    if not order.on_gpu:  # CUDA reserves far more addresses than it uses.
        trained.cap_memory_for(metadata, order.weights, order.data_root)
    else:
        hardware.configure(deterministic=False)
        hardware.expect_varying_shapes()
        if kind is LanguageModel:
            setting = replace(setting, precision=_precision_on_gpu(metadata))
    if kind is LanguageModel and metadata.model.lora:
        kind = _OnSharedBase if order.weights else _SharedBase
    model = kind(metadata, setting)
    trained.restore(model, order.weights)
    if order.on_gpu:
        if not metadata.model.lora and (dtype := AUTOCAST_TYPES[setting.precision]):
            for weights in model.module.parameters():  # Not the buffers: positions need their bits.
                weights.data = weights.data.to(dtype)
        model.place(hardware.device, channels_last=False)
    return model, hardware


def _precision_on_gpu(metadata: ModelMetadata) -> str:
    """fp16 overflows in some models, so only one that was trained in it is trusted with it."""
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp16" if (metadata.spec or {}).get("precision") == "fp16" else "fp32"
