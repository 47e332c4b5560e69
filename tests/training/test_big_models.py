"""What lets a model be larger than a device, tried in the test's own process."""

import psutil
import pytest
import torch
import torchvision
import transformers
from safetensors.torch import load_file
from torch import nn

from tests.support.in_process import ingest, request_for
from tests.support.language import as_lines, orders, write_language_model
from trainport.defaults import place, resolve
from trainport.spec import JobSpec
from trainport_worker.data import load_data
from trainport_worker.models import initial_model
from trainport_worker.models.blocks import find_blocks, recompute_in_backward
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.tasks import TASKS
from trainport_worker.training.tensor_files import write_tensors

UPLOAD = "ds_" + "0" * 20


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (torchvision.models.resnet18, {"BasicBlock": 8}),
        (torchvision.models.vit_b_32, {"EncoderBlock": 12, "Linear": 1}),
        (
            torchvision.models.swin_t,
            {"SwinTransformerBlock": 12, "PatchMerging": 3, "Sequential": 1},
        ),
        (
            lambda: nn.Sequential(encoder(), nn.Linear(8, 1)),
            {"TransformerEncoderLayer": 3, "Linear": 1},
        ),
    ],
)
def test_blocks_are_the_repeated_layers_however_they_are_grouped(build, wanted):
    with torch.device("meta"):
        found = [type(block).__name__ for block in find_blocks(build())]
    assert {name: found.count(name) for name in found} == wanted


def test_blocks_that_a_model_names_must_be_its_own():
    model = encoder()
    model.fsdp_blocks = [nn.Linear(1, 1)]
    with pytest.raises(JobFailure, match="its own submodules"):
        find_blocks(model)


def test_recomputing_keeps_only_the_input_of_each_block():
    def kept_values(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), id):
            model(rows)
        return sum(kept)

    model, rows = encoder(), torch.ones(4, 5, 8, requires_grad=True)
    before, names = kept_values(model), list(model.state_dict())
    assert recompute_in_backward(model)
    assert kept_values(model) == 3 * rows.numel() < before / 10
    assert list(model.state_dict()) == names


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return ingest(as_lines(orders(4)), tmp_path_factory.mktemp("chats"))


@pytest.mark.parametrize("lora", [None, True])
def test_a_hub_model_stays_in_its_files_until_it_is_sharded(chats, tmp_path, lora):
    write_language_model(folder := tmp_path / "model")
    in_bf16 = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    in_bf16.save_pretrained(folder, max_shard_size="30KB")
    del in_bf16
    asked = JobSpec(dataset=UPLOAD, model={"name": "huggingface", "repo": "model", "lora": lora})
    spec = resolve(asked, drawn_seed=1, manifests={UPLOAD: chats.manifest})
    spec = place(spec, devices=2, accelerator="cpu", has_bf16=False)
    context = Context(request_for(spec, tmp_path, chats, tmp_path), Hardware(), print)
    data = load_data(context)
    model = initial_model(TASKS[data.task](data, context).metadata, context, sharded=True)

    maps = psutil.Process().memory_maps(grouped=False)
    spans = [
        [int(end, 16) for end in each.addr.split("-")] for each in maps if str(folder) in each.path
    ]
    base = [w for name, w in model.module.named_parameters() if "lora" not in name]
    assert len(base) > 20
    for weights in base:
        assert any(start <= weights.data_ptr() < end for start, end in spans)
        assert model.type_of(weights) == torch.float32


def test_the_library_reads_what_is_written_of_any_type_and_layout(tmp_path):
    images = torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.arange(3, dtype=torch.bfloat16),
        "channels last": images,
        "expanded": torch.tensor([7]).expand(2, 2),
        "every other": torch.arange(6.0)[::2],
        "one of many": torch.arange(6.0)[::6],
        "scalar/ü": torch.tensor(0.5, dtype=torch.float64),
        "no rows": torch.empty(0, 5),
    }
    write_tensors(tmp_path / "file", tensors, {})
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
