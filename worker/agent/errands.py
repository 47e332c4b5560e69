"""Runs an errand in a fresh fork that sees no GPU, and sends back what came of it."""

import asyncio
import json
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from trainport.protocol import MAX_ERRAND_SECONDS, Errand, JobInputs
from trainport.resources import JobError
from trainport.spec import ResolvedSpec
from worker.agent.fetching import Fetcher
from worker.agent.link import Refused, Revoked
from worker.agent.site import Site
from worker.agent.verdict import blame
from worker.messages import ErrandOrder, Finished, JobOrder, encode

ERRAND_ENTRY = "worker.errands:main"
CHECK_ENTRY = "worker.errands:main_of_check"
RESULT = "result"
_OUTPUT_BYTES_SHOWN = 500


async def run_errand(errand: Errand, site: Site, allows_code: bool) -> None:
    scratch = site.scratch_dir / errand.id
    url = f"/v1/workers/errands/{errand.id}"
    try:
        try:
            scratch.mkdir()
            async with asyncio.timeout(MAX_ERRAND_SECONDS):
                error = await _run(errand, site, scratch, allows_code)
            if error is None:
                await site.link.upload(f"{url}/result", scratch / RESULT)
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


async def _run(errand: Errand, site: Site, scratch: Path, allows_code: bool) -> JobError | None:
    with Fetcher(site) as fetch:
        if errand.job:
            entry, runs_code = CHECK_ENTRY, True
            order: BaseModel = await _check_order(errand.job, site, scratch, fetch)
        else:
            entry, order = ERRAND_ENTRY, await _model_order(errand, site, scratch, fetch)
            runs_code = await asyncio.to_thread(_is_custom, order.card)
        if runs_code and not allows_code:
            return JobError(code="code_not_allowed", message="This worker lacks --allow-code.")
        environment = site.machine.environment([]) | {"TMPDIR": str(scratch)}
        async with site.launcher.launch(entry, [environment]) as group:
            (process,) = group.processes
            process.orders.write(encode(order))
            tail = asyncio.create_task(_last_output(process.output))
            heard = asyncio.create_task(_last_words(process.messages))
            # A process that it started may keep its socket open after it has died.
            exited = asyncio.create_task(group.next_exit())
            try:
                await asyncio.wait([heard, exited], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await group.kill()
            last_words, output = await heard, await tail
    if last_words.endswith(b"\n"):
        return Finished.model_validate_json(last_words).exit.error
    return JobError(code="crashed", message=f"The errand's process died. {output}".strip())


async def _model_order(errand: Errand, site: Site, scratch: Path, fetch: Fetcher) -> ErrandOrder:
    assert errand.kind != "check"
    assert errand.card
    assert errand.weights
    return ErrandOrder(
        kind=errand.kind,
        card=await fetch.file(errand.card),
        weights=await fetch.file(errand.weights),
        rows=await fetch.rows(errand.rows, scratch) if errand.rows else None,
        json_rows=await fetch.once(errand.json_rows, scratch) if errand.json_rows else None,
        bundles=await fetch.files(errand.bundles),
        keep=errand.keep,
        threads=_threads(site),
        result=scratch / RESULT,
    )


async def _check_order(job: JobInputs, site: Site, scratch: Path, fetch: Fetcher) -> JobOrder:
    assert isinstance(job.spec, ResolvedSpec)  # A script is never checked.
    return JobOrder(
        spec=job.spec,
        threads=_threads(site),
        files=await fetch.job_files(job),
        scratch_dir=scratch,
        datasets_dir=site.datasets_dir,
        data_root=site.data_root,
        cache=site.cache,
    )


def _threads(site: Site) -> int:
    return max(1, site.machine.cores // 2)


def _is_custom(card: Path) -> bool:
    return bool(json.loads(card.read_bytes())["model"]["name"] == "custom")


async def _last_words(messages: asyncio.StreamReader) -> bytes:
    with suppress(ConnectionError):
        return await messages.readline()
    return b""


async def _last_output(output: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await output.read(2**16):
        tail = (tail + chunk)[-_OUTPUT_BYTES_SHOWN:]
    return tail.decode(errors="replace").replace("\0", "")
