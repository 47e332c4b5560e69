"""What is asked of CUDA and what is made of its errors, as far as that shows without a GPU."""

import copy
import importlib
import os

import pytest
import torch
from torch._utils import ExceptionWrapper

from tests.support.in_process import build_model
from trainport.defaults import place, resolve
from trainport.metadata import ImageInputs, ModelMetadata, TokenInputs
from trainport.spec import JobSpec
from trainport_worker.programs.failures import explain
from trainport_worker.runtime.hardware import CudaHardware
from trainport_worker.runtime.precision import WithPrecision
from trainport_worker.runtime.rendezvous import listen_on

IMAGES = ImageInputs(channels=3, size=32, crop_size=32, mean=[0] * 3, std=[1] * 3)
TOKENS = TokenInputs(column="text", tokenizer={}, pad_id=0)
BERT = {"model_type": "bert", "vocab_size": 9, "hidden_size": 12, "num_hidden_layers": 1}


@pytest.fixture
def replicate(monkeypatch):
    """DataParallel's own function, with its copies made on the CPU."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    return lambda model: module.replicate(model, [0, 1])[1]


@pytest.mark.parametrize("name", ["mlp", "small_cnn", "resnet18", "huggingface"])
def test_a_replica_of_data_parallel_gives_the_plain_gradient(replicate, name):
    inputs, batch = IMAGES, [torch.randn(2, 3, 32, 32)]
    if name == "huggingface":
        inputs, batch = TOKENS, [torch.tensor([[3, 4, 0]]), torch.tensor([[1, 1, 0]])]
    facts = {"task": "classification", "outputs": 2, "classes": [0, 1], "config": BERT}
    metadata = ModelMetadata(model={"name": name}, inputs=inputs, **facts)
    model = WithPrecision(build_model(metadata), "cpu", torch.bfloat16).eval()
    plain = copy.deepcopy(model)
    plain(*batch).sum().backward()
    replicate(model)(*batch).sum().backward()
    for own, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad, wanted.grad)


def test_a_model_that_asks_a_replica_for_its_parameters_is_told_why_it_fails(replicate, tmp_path):
    try:
        next(replicate(torch.nn.Linear(1, 1)).parameters())
    except StopIteration:
        carried = ExceptionWrapper(where="in replica 0 on device 0")
    with pytest.raises(StopIteration) as raised:
        carried.reraise()
    assert "use ddp" in explain(raised.value, 0, tmp_path, training=True).exit.error.message


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("uncorrectable ECC error encountered", "crashed"),
        ("CUDA-capable device(s) is/are busy or unavailable", "crashed"),
        ("device-side assert triggered", "failed"),
        ("out of memory", "out_of_memory"),
    ],
)
def test_only_a_fault_of_the_gpu_itself_is_tried_again_as_it_is(words, outcome, tmp_path):
    error = RuntimeError(f"CUDA error: {words}")
    assert explain(error, 0, tmp_path, training=True).exit.outcome == outcome


def test_deterministic_leaves_attention_only_its_plain_kernel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    for flag in ("benchmark", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, True)
    kinds = torch.nn.attention.SDPBackend
    fused = [kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.CUDNN_ATTENTION]
    with torch.nn.attention.sdpa_kernel([*fused, kinds.MATH]):
        CudaHardware(0, warn=print).configure(deterministic=True)
        assert torch.nn.attention._cur_sdpa_kernel_backends() == [kinds.MATH]
    assert not torch.backends.cudnn.benchmark
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("asked", "accelerator", "is_recent", "precision"),
    [
        ({}, "cuda", True, "tf32"),
        ({}, "cuda", False, "fp32"),
        ({}, "cpu", True, "fp32"),
        ({"precision": "fp32"}, "cuda", True, "fp32"),
        ({"deterministic": True}, "cuda", True, "fp32"),
        ({"deterministic": True, "precision": "tf32"}, "cuda", True, "tf32"),
    ],
)
def test_tf32_is_the_default_where_it_exists(asked, accelerator, is_recent, precision):
    spec = resolve(JobSpec(dataset="synthetic", **asked), drawn_seed=1)
    placed = place(spec, devices=1, accelerator=accelerator, has_bf16=is_recent)
    assert placed.precision == precision
    assert resolve(JobSpec(**placed.model_dump()), drawn_seed=2).precision == precision


def test_tf32_is_turned_on_and_cudnn_plans_nothing_for_shapes_that_vary(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    for flag in ("benchmark", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, False)
    kinds, hardware = torch.nn.attention.SDPBackend, CudaHardware(0, warn=print)
    with torch.nn.attention.sdpa_kernel([kinds.FLASH_ATTENTION, kinds.CUDNN_ATTENTION]):
        hardware.configure(deterministic=False, tf32=True)
        assert torch.backends.cudnn.benchmark
        hardware.expect_varying_shapes()
        assert torch.nn.attention._cur_sdpa_kernel_backends() == [kinds.FLASH_ATTENTION]
    assert not torch.backends.cudnn.benchmark
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32


def test_the_operators_network_interface_stands(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "ib"})
    listen_on("eth0")
    assert os.environ == {"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth0"}
