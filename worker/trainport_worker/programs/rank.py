"""One rank, from its launch request to its outcome."""

import importlib
import socket
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._dynamo.callback import on_compile_end, on_compile_start

from trainport import kinds
from trainport.memory_guess import may_be_large
from trainport.protocol import Exited
from trainport.resources import JobError
from trainport_worker.data import load_data
from trainport_worker.data.dataset import Subset
from trainport_worker.models import initial_model
from trainport_worker.models.blocks import recompute_in_backward
from trainport_worker.programs.check import check_code
from trainport_worker.programs.failures import explain
from trainport_worker.runtime import rendezvous
from trainport_worker.runtime.channel import Channel
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import Diverged
from trainport_worker.runtime.hardware import CudaHardware, Hardware
from trainport_worker.runtime.messages import SUCCEEDED, Beat, Finished, RankRequest
from trainport_worker.runtime.seeds import generator
from trainport_worker.strategies import STRATEGIES
from trainport_worker.tasks import TASKS
from trainport_worker.tasks.task import Task
from trainport_worker.training.check_in import CheckIn
from trainport_worker.training.loop import Loop, Stopped
from trainport_worker.training.reporter import Reporter
from trainport_worker.training.saver import Saver
from trainport_worker.training.schedules import Length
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
    """The whole way from the launch to the first step."""
    spec, check = request.spec, None
    sharded = kinds.STRATEGIES[request.strategy].shards

    hardware = _open_devices(request, channel, sharded=sharded)
    context = Context(request, hardware, channel.warn)

    with channel.busy():
        data = load_data(context)
        task = TASKS[data.task](data, context)
        model = initial_model(task.metadata, context, sharded=sharded)
    if not data.has_fixed_shapes:
        hardware.expect_varying_shapes()
    if spec.runs_code:
        task, check = check_code(model, task, data, context)
        print(f"Checked: the shapes {check.input_shapes} give {check.output_shapes}")
    if spec.activation_checkpointing and not recompute_in_backward(model.module):
        channel.warn(
            "nothing_to_recompute",
            "activation_checkpointing has no effect, as the model has no blocks of several layers "
            "in an nn.Sequential or nn.ModuleList. To save memory, lower micro_batch_size.",
        )

    group = rendezvous.join(request, hardware, channel)
    with channel.busy() if sharded else nullcontext():  # Only now are its weights read.
        strategy = STRATEGIES[request.strategy](model, request, hardware, group)
    updater = Updater(strategy, spec)

    saver = Saver(task, data, strategy, updater, request, channel)
    state = RunState(epochs=spec.epochs, max_steps=spec.max_steps)
    if request.files.checkpoint:
        with channel.busy():
            state = saver.restore(request.files.checkpoint)
        state.aim_for(spec)
    with channel.busy():  # Not before: until it is restored, a model may have no weights.
        strategy.inspect(lambda: task.inspect(model))
        is_fresh = not (request.files.checkpoint or request.files.weights)
        if is_fresh and model.fit_to_data(partial(_sample, task, data.train, spec.seed)):
            group.copy_from_leader_(model.module.buffers())  # Machines may round differently.

    parameters = sum(weights.numel() for weights in model.module.parameters())
    print(
        f"{spec.model.name}, {parameters:,} parameters, {len(data.train):,} rows: "
        f"{request.strategy} on {hardware.device} in {spec.precision}, micro-batches of up to "
        f"{spec.micro_batch_size} rows, from step {state.step}"
    )
    length = Length.of(spec, len(data.train))
    reporter = Reporter(channel, spec, state, length, group.size)
    if group.is_leader:
        reporter.started(check, model.metadata.model.revision)
    return Loop(
        spec=spec,
        data=data,
        task=task,
        strategy=strategy,
        updater=updater,
        check_in=CheckIn(channel, group, follow_threads=not spec.deterministic),
        state=state,
        saver=saver,
        reporter=reporter,
        length=length,
        stop_after_epoch=request.stop_after_epoch,
    )


def _sample(task: Task, rows: Subset, seed: int, count: int) -> tuple[torch.Tensor, ...]:
    picked = rows.indices[torch.randperm(len(rows), generator=generator(seed, "sample"))[:count]]
    return task.load(rows.dataset, picked, training=False).inputs


def _open_devices(request: RankRequest, channel: Channel, *, sharded: bool) -> Hardware:
    deterministic = request.spec.deterministic
    torch.set_num_threads(1 if deterministic else request.threads)
    hardware = (
        CudaHardware(request.local_rank, channel.warn)
        if request.accelerator == "cuda"
        else Hardware()
    )
    tf32 = request.spec.precision == "tf32"
    large = sharded or may_be_large(request.spec)
    hardware.configure(deterministic=deterministic, tf32=tf32, large=large)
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
    if not loop.saver.takes_part:
        return SUCCEEDED
    with channel.busy():
        finished = _wrap_up(loop, exited)
    return finished if loop.strategy.group.is_leader else SUCCEEDED


def _wrap_up(loop: Loop, exited: Exited) -> Finished:
    state, stopping = loop.state, loop.spec.early_stopping
    if exited.outcome == "stopped" and loop.strategy.group.is_leader:
        loop.reporter.progressed(force=True)
    elif stopping and exited.outcome == "succeeded" and state.step < loop.length.steps:
        unit = "validations" if loop.spec.validate_every_steps else "epochs"
        reason = (
            f"Stopped early: {stopping.metric} has not improved for {stopping.patience} {unit}."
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
