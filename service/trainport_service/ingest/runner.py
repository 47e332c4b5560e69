"""Runs the reading in a child, so that no file can crash, stall or bloat the service."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory

from trainport.manifest import Manifest
from trainport.refusal import Refusal
from trainport_service.ingest.limits import SECONDS_FOR_A_FILE, SECONDS_FOR_A_FOLDER
from trainport_service.ingest.request import REQUEST_FILE, IngestRequest, Outcome

# Thread pools and Arrow's own allocator reserve memory by the core, which would eat up the cap.
# The thresholds let malloc reuse one block's memory for the next.
_FRUGAL_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(256 * 2**20),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONUTF8": "1",
}


async def run_ingest(request: IngestRequest) -> Manifest:
    """Write the stored form of `request.source` to `request.output`, synced to disk.

    Raises `Refusal` for anything that is wrong with the data, and `OSError` for a full disk.
    """
    request.output.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".reading-", dir=request.output) as name:
        scratch = Path(name)
        (scratch / REQUEST_FILE).write_text(request.model_dump_json(), encoding="utf-8")
        usual = SECONDS_FOR_A_FOLDER if request.source.is_dir() else SECONDS_FOR_A_FILE
        seconds = request.seconds or usual
        try:
            async with asyncio.timeout(seconds):
                outcome = await _run_child(scratch)
        except TimeoutError:
            raise Refusal(
                "file",
                f"Reading it took more than the {seconds:,g} seconds allowed. Send a part of it, "
                "or a table as Parquet or CSV.",
            ) from None
    if outcome.disk_errno is not None:
        raise OSError(outcome.disk_errno, os.strerror(outcome.disk_errno))
    if outcome.refusal is not None:
        raise Refusal(outcome.refusal.field, outcome.refusal.message)
    assert outcome.manifest is not None
    return outcome.manifest


async def _run_child(scratch: Path) -> Outcome:
    inherited = {key: text for key, text in os.environ.items() if not key.startswith("TRAINPORT_")}
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "trainport_service.ingest", scratch),
        stdin=PIPE,  # Never written to: the child dies when it closes.
        stdout=PIPE,
        env=inherited | _FRUGAL_ENVIRONMENT,
        start_new_session=True,
    )
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        answer = await child.stdout.read()
        status = await child.wait()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        child.stdin.close()
        await child.communicate()
    if status < 0:
        raise Refusal(
            "file",
            f"The reader was ended by signal {-status}: the file is damaged, or reading it needs "
            "more memory than there is. Save it afresh, or send a part of it.",
        )
    if status > 0:
        raise RuntimeError(f"The reader failed with status {status}; its traceback is in the log.")
    return Outcome.model_validate_json(answer)
