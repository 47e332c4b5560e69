"""What a task has to go by while it prepares its data."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from trainport.metadata import Inputs, Label, ModelMetadata, TargetScale
from trainport.spec import TaskName
from trainport_worker.models import huggingface
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware
from trainport_worker.runtime.messages import JobRequest
from trainport_worker.runtime.seeds import seed_python
from trainport_worker.runtime.workspace import Workspace

Kind = TypeVar("Kind", bound=Inputs)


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
        """The card of `init_from`."""

    @cached_property
    def repository(self) -> Path:
        """The files of a `huggingface` model."""
        return huggingface.locate(self.spec.model, self.request.data_root)

    @property
    def has_new_target(self) -> bool:
        """Whether the job predicts another column than `init_from` did."""
        if self.parent is None or self.parent.spec is None:
            return False
        return bool(self.parent.spec["dataset"].get("target") != self.spec.dataset.target)

    def seed_everything(self, seed: int) -> None:
        self.hardware.seed(seed)
        seed_python(seed)

    def inherited(self, kind: type[Kind]) -> Kind | None:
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

    def metadata(
        self,
        inputs: Inputs,
        classes: Sequence[Label] | None,
        target: TargetScale | None = None,
        *,
        task: TaskName | None = None,
    ) -> ModelMetadata:
        spec, config, task = self.spec, None, task or self.spec.task
        assert task is not None
        if spec.model.name == "huggingface":
            config = self.parent.config if self.parent else huggingface.read_config(self.repository)
        return ModelMetadata(
            model=spec.model,
            task=task,
            outputs=len(classes) if classes and spec.loss.name != "binary_cross_entropy" else 1,
            classes=list(classes) if classes else None,
            target=target or TargetScale(),
            config=config,
            inputs=inputs,
        )
