import asyncio
from types import SimpleNamespace

import pynvml
import pytest

from trainport.refusal import Refusal
from trainport.settings import WorkerSettings
from trainport_worker.agent.devices import discover
from trainport_worker.agent.meter import Meter

GPUS = [
    SimpleNamespace(uuid="GPU-aa11", name="Tesla V100", capability=(7, 0), memory=16 * 2**30),
    SimpleNamespace(uuid="GPU-ab22", name="NVIDIA A100", capability=(8, 0), memory=40 * 2**30),
    SimpleNamespace(uuid="GPU-cc33", name="NVIDIA GB10", capability=(12, 1), memory=None),
]
MIG = SimpleNamespace(uuid="MIG-dd44", name="NVIDIA A100 MIG 1g.5gb", memory=5 * 2**30)


def memory_info(gpu):
    if gpu.memory is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(total=gpu.memory, used=gpu.memory // 4)


def utilization(gpu):
    if gpu is MIG:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(gpu=10 * gpu.capability[0] % 100)


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    """A stand-in for the driver. `setattr` fails for a name that the real library lacks."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(GPUS),
        "nvmlDeviceGetHandleByIndex": GPUS.__getitem__,
        "nvmlDeviceGetHandleByUUID": {gpu.uuid: gpu for gpu in (*GPUS, MIG)}.__getitem__,
        "nvmlDeviceGetName": lambda gpu: gpu.name,
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetMemoryInfo": memory_info,
        "nvmlDeviceGetUtilizationRates": utilization,
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: gpu.capability,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(pynvml, name, stand_in)


def test_gpus_are_described_and_given_to_ranks_by_uuid():
    machine = discover(WorkerSettings())
    assert machine.accelerator == "cuda"
    assert [device.has_bf16 for device in machine.devices] == [False, True, True]
    assert [device.offer.memory_bytes for device in machine.devices] == [2**34, 40 * 2**30, None]
    assert machine.environment([2, 0]) == {"CUDA_VISIBLE_DEVICES": "GPU-cc33,GPU-aa11"}


@pytest.mark.parametrize(
    ("visible", "gpus", "expected"),
    [
        ("2, 0", None, ["GPU-cc33", "GPU-aa11"]),
        ("2,0", "1", ["GPU-aa11"]),
        ("1,7,0", None, ["GPU-ab22"]),
        ("GPU-ab,GPU-a", None, ["GPU-ab22"]),
        ("MIG-dd44", None, ["MIG-dd44"]),
        ("", None, []),
        ("-1", None, []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(monkeypatch, visible, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = discover(WorkerSettings(gpus=gpus))
    assert [device.uuid for device in machine.devices if device.uuid] == expected
    assert machine.accelerator == ("cuda" if expected else "cpu")


def test_use_is_read_for_each_offered_gpu_as_far_as_the_driver_tells_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,MIG-dd44")
    meter = Meter(discover(WorkerSettings()))
    meter.start()
    usage = [asyncio.run(meter.read(index)).usage for index in range(len(meter.latest))]
    meter.stop()
    figures = [(each.utilization_percent, each.memory_used_bytes) for each in usage]
    assert figures == [(20, None), (70, 2**32), (None, 5 * 2**28)]


@pytest.mark.parametrize("visible", [None, "0,1,2", "GPU-aa11,GPU-ab22,GPU-cc33"])
def test_a_gpu_that_nvml_cannot_read_leaves_the_others_their_places(monkeypatch, visible):
    def name_unless_lost(gpu):
        if gpu is GPUS[1]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return gpu.name

    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", name_unless_lost)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = discover(WorkerSettings())
    assert [device.is_known for device in machine.devices] == [True, False, True]
    assert machine.environment([2]) == {"CUDA_VISIBLE_DEVICES": "GPU-cc33"}


def test_a_mig_slice_is_offered_as_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,MIG-dd44")
    assert [each.offer.is_slice for each in discover(WorkerSettings()).devices] == [False, True]


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(Refusal, match="no GPU 3: 3 are visible"):
        discover(WorkerSettings(gpus="0,3"))


def test_a_driver_that_is_broken_is_not_taken_for_none(monkeypatch):
    def just_updated():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", just_updated)
    with pytest.raises(Refusal, match=r"version mismatch\. .*reboot"):
        discover(WorkerSettings())
    assert discover(WorkerSettings(cpu_devices=2)).accelerator == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert discover(WorkerSettings()).accelerator == "cpu"


@pytest.mark.parametrize(("cores", "slots"), [(1, 2), (3, 3), (64, 4)])
def test_without_a_driver_there_are_two_to_four_cpu_slots(monkeypatch, cores, slots):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    monkeypatch.setattr("trainport_worker.agent.devices._allowed_cores", lambda: cores)
    machine = discover(WorkerSettings())
    assert (machine.accelerator, len(machine.devices)) == ("cpu", slots)
    assert machine.environment([0]) == {"CUDA_VISIBLE_DEVICES": ""}
