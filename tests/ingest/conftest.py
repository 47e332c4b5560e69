import io
import itertools
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport_service.ingest import IngestRequest
from trainport_service.ingest.pipeline import ingest


@dataclass
class Stored:
    manifest: Manifest
    folder: Path

    @property
    def cells(self):
        return pq.read_table(self.folder / "data.parquet").to_pydict()

    @property
    def index(self):
        return pq.read_table(self.folder / "index.parquet").to_pydict()

    @property
    def types(self):
        return {column.name: column.type for column in self.manifest.columns}

    @property
    def warnings(self):
        return {warning.code: warning.message for warning in self.manifest.warnings}


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads text, bytes or a path in this process. Keywords are options, or the request's."""
    root = tmp_path_factory.mktemp("ingest")
    numbers = itertools.count()

    def read(content, **settings):
        folder = root / str(next(numbers))
        for name in ("scratch", "output"):
            (folder / name).mkdir(parents=True)
        source = content if isinstance(content, Path) else folder / "upload"
        if source is not content:
            source.write_bytes(content.encode() if isinstance(content, str) else content)
        fields = {key: settings.pop(key) for key in IngestRequest.model_fields if key in settings}
        request = IngestRequest(
            source=source, filename="upload", output=folder / "output", options=settings, **fields
        )
        return Stored(ingest(request, folder / "scratch"), request.output)

    return read


@pytest.fixture(scope="session")
def refusal(read):
    """What `read` refuses with, as `field: message`."""

    def refusal(content, **settings):
        with pytest.raises(Refusal) as caught:
            read(content, **settings)
        return str(caught.value)

    return refusal


@pytest.fixture(scope="session")
def zipped():
    def zipped(files):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return buffer.getvalue()

    return zipped
