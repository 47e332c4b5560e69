"""Runs a worker call in a fresh fork that sees no GPU, and sends back what came of it."""

import asyncio
import json
import shutil
from contextlib import suppress
from pathlib import Path

from trainport.protocol import MAX_CALL_SECONDS, MAX_MERGE_SECONDS, JobInputs, WorkerCall
from trainport.resources import JobError
from trainport.spec import ModelSpec, ResolvedSpec
from trainport_worker.agent.context import WorkerContext
from trainport_worker.agent.fetching import Fetcher
from trainport_worker.agent.outcome import blame
from trainport_worker.agent.probes import probe_disk
from trainport_worker.agent.replies import Refused, Revoked
from trainport_worker.runtime.messages import (
    EstimateRequest,
    EvaluationRequest,
    Finished,
    JobRequest,
    ModelRequest,
    encode,
)

CALL_ENTRY = "trainport_worker.programs.calls:main"
CHECK_ENTRY = "trainport_worker.programs.calls:main_of_check"
ESTIMATE_ENTRY = "trainport_worker.programs.calls:main_of_estimate"
EVALUATION_ENTRY = "trainport_worker.programs.calls:main_of_evaluation"
RESULT = "result"
_OUTPUT_BYTES_SHOWN = 500


async def run_call(call: WorkerCall, context: WorkerContext, allows_code: bool) -> None:
    scratch = context.scratch_dir / call.id
    url = f"/v1/workers/calls/{call.id}"
    seconds = MAX_MERGE_SECONDS if call.kind == "merge" else MAX_CALL_SECONDS
    try:
        try:
            scratch.mkdir()
            async with asyncio.timeout(seconds):
                error = await _run(call, context, scratch, allows_code)
            if error is None:
                await context.client.upload(f"{url}/result", scratch / RESULT)
        except Revoked:
            return
        except TimeoutError:
            message = f"It took more than {seconds} s."
            error = JobError(code="timeout", message=message)
        except Exception as fault:
            error = blame(fault, context.scratch_dir).error
        # Libraries word a failed write in many ways. With this code, another worker gets the call.
        if error and (problem := await asyncio.to_thread(probe_disk, context.scratch_dir)):
            error = JobError(code="disk_full", message=problem.message)
        if error:
            with suppress(Refused):
                await context.client.post(f"{url}/failure", encode(error))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


async def _run(
    call: WorkerCall, context: WorkerContext, scratch: Path, allows_code: bool
) -> JobError | None:
    request: JobRequest | ModelRequest
    with Fetcher(context) as fetch:
        if call.job:
            entry = CHECK_ENTRY
            request = await _check_request(call.job, context, scratch, fetch)
            if call.kind == "estimate":
                entry, request = ESTIMATE_ENTRY, _for_own_devices(request, context)
            elif call.kind == "evaluate":
                first = await fetch.file(call.weights) if call.weights else None
                entry = EVALUATION_ENTRY
                request = EvaluationRequest(**dict(request), first_weights=first)
            model, runs_code = request.spec.model, request.spec.runs_code
        else:
            entry, request = CALL_ENTRY, await _model_request(call, context, scratch, fetch)
            model = await asyncio.to_thread(model_of, request.metadata)
            runs_code = model.name == "custom"
        if runs_code and not allows_code:
            return JobError(code="code_not_allowed", message="This worker lacks --allow-code.")
        is_trusted = not runs_code and not call.bundles
        environment = context.machine.environment([]) | {"TMPDIR": str(scratch)}
        async with context.launcher.launch(
            entry, [environment], with_credentials=is_trusted, for_hub=bool(model.repo)
        ) as group:
            (process,) = group.processes
            process.requests.write(encode(request))
            tail = asyncio.create_task(last_output(process.output))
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
    return JobError(code="crashed", message=f"The worker call's process died. {output}".strip())


async def _model_request(
    call: WorkerCall, context: WorkerContext, scratch: Path, fetch: Fetcher
) -> ModelRequest:
    assert call.kind != "check"
    assert call.kind != "estimate"
    assert call.kind != "evaluate"
    assert call.metadata
    assert call.weights
    return ModelRequest(
        kind=call.kind,
        metadata=await fetch.file(call.metadata),
        weights=await fetch.file(call.weights),
        bundles=await fetch.files(call.bundles),
        data_root=context.data_root,
        threads=_threads(context),
        result=scratch / RESULT,
    )


async def _check_request(
    job: JobInputs, context: WorkerContext, scratch: Path, fetch: Fetcher
) -> JobRequest:
    assert isinstance(job.spec, ResolvedSpec)  # A script is never checked.
    return JobRequest(
        spec=job.spec,
        threads=_threads(context),
        files=await fetch.job_files(job),
        scratch_dir=scratch,
        datasets_dir=context.datasets_dir,
        data_root=context.data_root,
        cache=context.cache,
    )


def _for_own_devices(request: JobRequest, context: WorkerContext) -> EstimateRequest:
    machine = context.machine
    has_bf16 = all(device.has_bf16 for device in machine.devices)
    return EstimateRequest(**dict(request), accelerator=machine.accelerator, has_bf16=has_bf16)


def _threads(context: WorkerContext) -> int:
    return max(1, context.machine.cores // 2)


def model_of(metadata: Path) -> ModelSpec:
    return ModelSpec.model_validate(json.loads(metadata.read_bytes())["model"])


async def _last_words(messages: asyncio.StreamReader) -> bytes:
    with suppress(ConnectionError):
        return await messages.readline()
    return b""


async def last_output(output: asyncio.StreamReader) -> str:
    tail = b""
    while chunk := await output.read(2**16):
        tail = (tail + chunk)[-_OUTPUT_BYTES_SHOWN:]
    return tail.decode(errors="replace").replace("\0", "")
