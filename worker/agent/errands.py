"""Runs an errand in a fresh fork that sees no GPU, and sends back what came of it."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from trainport.protocol import MAX_ERRAND_SECONDS, Errand
from trainport.resources import JobError
from worker.agent.fetching import Fetcher
from worker.agent.link import Refused, Revoked
from worker.agent.site import Site
from worker.agent.verdict import blame
from worker.messages import ErrandOrder, Finished, encode

ERRAND_ENTRY = "worker.errands:main"
_OUTPUT_BYTES_SHOWN = 500


async def run_errand(errand: Errand, site: Site, allows_code: bool = False) -> None:
    scratch = site.scratch_dir / errand.id
    url = f"/v1/workers/errands/{errand.id}"
    try:
        try:
            scratch.mkdir()
            async with asyncio.timeout(MAX_ERRAND_SECONDS):
                error = await _run(errand, site, scratch)
            if error is None:
                await site.link.upload(f"{url}/result", scratch / "result")
        except Revoked:
            return
        except TimeoutError:
            message = f"It took more than {MAX_ERRAND_SECONDS} s. Send fewer rows at a time."
            error = JobError(code="timeout", message=message)
        except Exception as fault:
            error = blame(fault, site.scratch_dir).error
        if error:
            with suppress(Refused):
                await site.link.post(f"{url}/failure", encode(error))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


async def _run(errand: Errand, site: Site, scratch: Path) -> JobError | None:
    with Fetcher(site) as fetch:
        order = ErrandOrder(
            kind=errand.kind,
            card=await fetch.file(errand.card),
            weights=await fetch.file(errand.weights),
            rows=await fetch.rows(errand.rows, scratch) if errand.rows else None,
            keep=errand.keep,
            threads=max(1, site.machine.cores // 2),
            result=scratch / "result",
        )
        environment = site.machine.environment([]) | {"TMPDIR": str(scratch)}
        async with site.launcher.launch(ERRAND_ENTRY, [environment]) as group:
            (process,) = group.processes
            process.orders.write(encode(order))
            output = asyncio.create_task(process.output.read())
            last_words = b""
            with suppress(ConnectionError):
                last_words = await process.messages.readline()
            await group.kill()
            tail = (await output)[-_OUTPUT_BYTES_SHOWN:].decode(errors="replace")
    if last_words.endswith(b"\n"):
        return Finished.model_validate_json(last_words).exit.error
    return JobError(code="crashed", message=f"The errand's process died. {tail}".replace("\0", ""))
