"""One rank, from its order to its last word."""

import importlib
import math
import socket
import warnings
from typing import Any

import torch
from torch._dynamo.callback import on_compile_end, on_compile_start

from trainport.protocol import Exited
from trainport.resources import JobError
from trainport_worker.data import load_task
from trainport_worker.data.context import Context
from trainport_worker.programs.code_check import check_code
from trainport_worker.programs.failures import explain
from trainport_worker.runtime import rendezvous
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.errors import Diverged
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.runtime.messages import SUCCEEDED, Beat, Finished, RankRequest
from trainport_worker.tasks.objectives import build_objective
from trainport_worker.training.advice import Advisor
from trainport_worker.training.check_in import CheckIn
from trainport_worker.training.checkpoint import Checkpoint
from trainport_worker.training.initial_model import initial_model
from trainport_worker.training.loop import Loop, Stopped
from trainport_worker.training.parallel import ParallelModel
from trainport_worker.training.reporter import Reporter
from trainport_worker.training.saver import Saver
from trainport_worker.training.state import RunState
from trainport_worker.training.updater import Updater


def main(agent: socket.socket) -> None:
    channel = Channel(agent)
    request = RankRequest.model_validate_json(channel.read_line())
    loop = None
    try:
        loop = _prepare(request, channel)
        finished = _train(loop, channel)
    except BaseException as error:
        finished = explain(error, request.rank, request.scratch_dir, training=loop is not None)
    channel.finish(finished)


def _prepare(request: RankRequest, channel: Channel) -> Loop:
    spec = request.spec
    hardware = _set_up(request, channel)
    with channel.busy():
        context = Context(request, hardware, channel.warn)
        task = load_task(context)
        model = initial_model(task.metadata, context)
    check = None
    if spec.runs_code:
        objective, check = check_code(model, task, context)
        print(f"Checked: the shapes {check.input_shapes} give {check.output_shapes}")
    else:
        objective = build_objective(spec.loss, task, hardware)
    group = rendezvous.join(request, hardware, channel)
    parallel = ParallelModel(
        model, task.metadata, spec, request.strategy, request.devices, hardware, group
    )
    updater = Updater(model, spec, hardware.device.type)
    metadata = task.metadata.model_copy(
        update={"job_id": request.job_id, "spec": spec.model_dump()}
    )
    saver = Saver(model, updater, metadata, request.scratch_dir, channel)
    state = RunState(epochs=spec.epochs)
    if request.files.checkpoint:
        with channel.busy():
            checkpoint = Checkpoint.read(request.files.checkpoint)
            saver.restore(checkpoint)
        state = checkpoint.state
        state.aim_for(spec.epochs, spec.early_stopping)
    print(
        f"{spec.model.name}, {sum(weights.numel() for weights in model.parameters()):,} "
        f"parameters, {len(task.train.rows):,} rows: {request.strategy} on {hardware.device} in "
        f"{spec.precision}, pieces of up to {parallel.micro_batch_size} rows, "
        f"from step {state.step}"
    )
    steps_per_epoch = math.ceil(len(task.train.rows) / spec.batch_size)
    reporter = Reporter(channel, state, steps_per_epoch, Advisor(spec, group.size, channel.warn))
    if group.is_leader:
        reporter.started(check)
    return Loop(
        spec=spec,
        task=task,
        objective=objective,
        model=parallel,
        updater=updater,
        group=group,
        check_in=CheckIn(channel, group, follow_threads=not spec.deterministic),
        state=state,
        saver=saver,
        reporter=reporter,
        stop_after_epoch=request.stop_after_epoch,
    )


def _set_up(request: RankRequest, channel: Channel) -> Hardware:
    deterministic = request.spec.deterministic
    torch.set_num_threads(1 if deterministic else request.threads)
    hardware = (
        CudaHardware(request.local_rank, channel.warn)
        if request.accelerator == "cuda"
        else Hardware()
    )
    hardware.configure(deterministic=deterministic)
    if deterministic:
        _use_deterministic_kernels(channel)
    if request.spec.compile:
        with channel.busy():
            importlib.import_module("torch._inductor.compile_fx")
        on_compile_start(lambda _: channel.send(Beat(busy=True)))
        on_compile_end(lambda _: channel.send(Beat()))
    return hardware


def _use_deterministic_kernels(channel: Channel) -> None:
    """Where torch has none, the job's owner hears of it, and the job goes on."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    show = warnings.showwarning

    def forward(message: Warning | str, *details: Any) -> None:
        kernel, found, _ = str(message).partition(" does not have a deterministic implementation")
        if found:
            channel.warn(
                "not_deterministic",
                f"torch has no deterministic {kernel}, so this model's weights may differ from "
                "run to run. A model without that operation repeats exactly.",
            )
        show(message, *details)

    warnings.showwarning = forward  # type: ignore[assignment]


def _train(loop: Loop, channel: Channel) -> Finished:
    exited = Exited(outcome="succeeded")
    try:
        loop.run()
    except Stopped:
        exited = Exited(outcome="stopped")
    except Diverged:
        exited = _diverged(loop)
    if not loop.group.is_leader:
        return SUCCEEDED
    with channel.busy():
        return _wrap_up(loop, exited)


def _wrap_up(loop: Loop, exited: Exited) -> Finished:
    state, stopping = loop.state, loop.spec.early_stopping
    if exited.outcome == "stopped":
        loop.reporter.progressed(force=True)
    elif stopping and exited.outcome == "succeeded" and state.epochs_done < state.epochs:
        reason = (
            f"Stopped early: {stopping.metric} has not improved for {stopping.patience} epochs."
        )
        exited = Exited(outcome="succeeded", reason=reason)
    if exited.error is None:
        try:
            loop.saver.save_checkpoint(state)
        except Diverged:
            exited = _diverged(loop)
    artifacts = loop.saver.save_artifacts(state, with_last=exited.error is None)
    return Finished(exit=exited, artifacts=artifacts)


def _diverged(loop: Loop) -> Exited:
    message = (
        f"The loss or the weights were no longer finite by step {loop.state.step}. "
        "Lower optimizer.lr, or set max_grad_norm or schedule.warmup_steps."
    )
    return Exited(outcome="failed", error=JobError(code="diverged", message=message))
