"""What the parts of a job have to go by while they are set up."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from trainport.metadata import Inputs, ModelMetadata
from trainport_worker.runtime import hub
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import JobRequest
from trainport_worker.runtime.seeds import seed_python
from trainport_worker.runtime.workspace import Workspace

SomeInputs = TypeVar("SomeInputs", bound=Inputs)


class Context:
    def __init__(
        self, request: JobRequest, hardware: Hardware, warn: Callable[[str, str], None]
    ) -> None:
        self.request = request
        self.spec = request.spec
        self.hardware = hardware
        self.warn = warn
        self.workspace = Workspace(request.scratch_dir, request.files.bundles)
        path = request.files.parent_metadata
        self.parent = ModelMetadata.model_validate_json(path.read_bytes()) if path else None
        """The model metadata of `init_from`."""

    @cached_property
    def repository(self) -> Path:
        """The files of `model.repo`, perhaps without its weights."""
        folder = hub.locate(self.spec.model, self.request.data_root, weights=False)
        hub.check_library(self.spec.model, folder)
        return folder

    @property
    def has_new_target(self) -> bool:
        """Whether the job predicts another column than `init_from` did."""
        if self.parent is None or self.parent.spec is None:
            return False
        return bool(self.parent.spec["dataset"].get("target") != self.spec.dataset.target)

    def seed_everything(self, seed: int) -> None:
        self.hardware.seed(seed)
        seed_python(seed)

    def inherited(self, kind: type[SomeInputs]) -> SomeInputs | None:
        """The preprocessing of `init_from`, without which its weights would mean nothing."""
        if self.parent is None:
            return None
        if not isinstance(self.parent.inputs, kind):
            raise JobFailure(
                "invalid_model",
                f"The job of init_from learnt from {self.parent.inputs.kind}, and this dataset is "
                "of another kind. Remove init_from.",
            )
        return self.parent.inputs
