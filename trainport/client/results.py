"""The calls that use what a job has produced."""

import os
from pathlib import Path

from trainport.client.base import Calls, job_path
from trainport.connection import persist
from trainport.errors import TrainportError
from trainport.files import atomic, sha256_of
from trainport.refusal import suggest
from trainport.resources import Artifact, Page


class ResultCalls(Calls):
    def artifacts(self, job_id: str) -> list[Artifact]:
        return list(self._pages(job_path(job_id, "artifacts"), Page[Artifact], "name"))

    def download(
        self, job_id: str, name: str = "model.safetensors", *, to: str | os.PathLike[str] = "."
    ) -> Path:
        """Save an artifact as the file `to`, or in it if that is a folder, and return its path.

        The file appears only once it is whole and has the hash that the service recorded.
        """
        hashes = {artifact.name: artifact.sha256 for artifact in self.artifacts(job_id)}
        if name not in hashes:
            advice = suggest(name, hashes) if hashes else "It has produced none yet."
            raise TrainportError("not_found", f"{job_id} has no artifact {name!r}. {advice}")
        path = Path(to) / Path(name).name if Path(to).is_dir() else Path(to)
        path.parent.mkdir(parents=True, exist_ok=True)

        def attempt() -> None:
            source = job_path(job_id, "artifacts", name)
            with self._connection.open("GET", source) as reply, atomic(path) as partial:
                with partial.open("wb") as file:
                    file.writelines(reply.iter_bytes())
                if sha256_of(partial) != hashes[name]:
                    detail = f"{name} arrived damaged, or was replaced meanwhile. Try again."
                    raise TrainportError("hash_mismatch", detail)

        persist(attempt, self._retry_seconds)
        return path
