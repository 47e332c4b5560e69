"""The parts of a job, set up in the test's own process."""

import asyncio

import torch

from tests.support.workers import write_fashion_mnist
from trainport_service.ingest import IngestRequest, run_ingest
from trainport_worker.models import model_kind
from trainport_worker.models.huggingface.base import HubModel
from trainport_worker.models.huggingface.drawing import initialize
from trainport_worker.models.model import Setting
from trainport_worker.runtime.cache import Cache
from trainport_worker.runtime.messages import LocalDataset, LocalFiles, RankRequest


def ingest(content, folder):
    (folder / "upload").write_bytes(content)
    request = IngestRequest(source=folder / "upload", filename="upload", output=folder / "stored")
    manifest = asyncio.run(run_ingest(request))
    files = {name: request.output / name for name in manifest.files}
    return LocalDataset(manifest=manifest, files=files)


def request_for(spec, folder, upload=None, data_root=None):
    return RankRequest(
        job_id="job",
        spec=spec,
        strategy="single",
        accelerator="cpu",
        devices=1,
        rank=0,
        local_rank=0,
        threads=1,
        files=LocalFiles(dataset=upload),
        scratch_dir=folder,
        datasets_dir=write_fashion_mnist(folder),
        data_root=data_root,
        # With no room, uploaded images are streamed.
        cache=Cache(folder=folder / "cache", limit_bytes=0),
    )


def build_model(metadata):
    """The plain network, with every weight drawn and none fetched."""
    setting = Setting(seed=torch.initial_seed(), has_saved_state=True)
    model = model_kind(metadata)(metadata, setting)
    if isinstance(model, HubModel):
        initialize(model.module, model.module.state_dict(), torch.float32)
    return model.module
