"""Chooses the worker, and any device, on which a model is loaded."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping

from sqlmodel import Session

from trainport_service.errors import Rejection
from trainport_service.jobs.results import WEIGHTS
from trainport_service.runtime import Runtime
from trainport_service.scheduling import claims
from trainport_service.serving.links import Link
from trainport_service.serving.state import Replica, Target
from trainport_service.signals import SERVING, WORKERS, Watch
from trainport_service.tables import JobRow
from trainport_service.worker_calls.asking import able_workers, shutting_down
from trainport_service.worker_calls.pending import Needs, boot_of

PATIENCE_SECONDS = 5
_SECONDS_TO_COME_BACK = 2
"""For a worker that has lost its link, before an endpoint leaves its device."""
_BYTES_OF_A_LANGUAGE_WEIGHT = {None: 2, "int8": 1, "nf4": 0.5}


def needs_of(target: Target) -> Needs:
    model = target.metadata.model
    return Needs("predict", frozenset(filter(None, [model.extra])), model.name == "custom")


def process_of(target: Target) -> str:
    """Adapters of one language model get the same name, and so share it in memory."""
    metadata, model = target.metadata, target.metadata.model
    identity: object = target.key
    if model.lora and metadata.inputs.kind == "chat":
        is_fp16 = (metadata.spec or {}).get("precision") == "fp16"
        identity = model.repo, model.revision, model.quantize, metadata.config, is_fp16
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


async def on_cpu(service: Runtime, replica: Replica, refusals: Mapping[Link, Rejection]) -> Link:
    """Beside its base model if that is warm, and else on the worker with the fewest models."""
    serving, target = service.serving, replica.target
    deadline = service.deadline(PATIENCE_SECONDS)
    with service.signals.watch(SERVING, WORKERS) as watch:
        while True:
            offers = await able_workers(service, needs_of(target))
            linked = [link for offer in offers if (link := serving.links.open_to(boot_of(offer)))]
            if untried := [link for link in linked if link not in refusals]:
                break
            if linked:
                raise refusals[linked[0]]
            await _wait(service, watch, deadline, replica, _no_link(offers[0].name))
    others = [each for each in serving.replicas.values() if each.link and each.device is None]
    counts, process = Counter(each.link for each in others), process_of(target)
    hosts = {each.link for each in others if process_of(each.target) == process}
    return min(untried, key=lambda link: (link not in hosts, counts[link], link.worker))


async def on_device(service: Runtime, replica: Replica) -> tuple[Link, int]:
    """Where the scheduler puts the endpoint's claim."""
    endpoint, needs = replica.target.endpoint, needs_of(replica.target)
    assert endpoint is not None
    name, least_bytes = endpoint.name, await service.read(_weights_bytes, replica.target)
    wish = claims.Wish(endpoint.owner, needs.code, min(needs.extras, default=None), least_bytes)
    has_asked = False  # Only once, or two versions that wait together would outbid each other.
    deadline, moves_at = service.deadline(PATIENCE_SECONDS), service.deadline(_SECONDS_TO_COME_BACK)
    with service.signals.watch(SERVING, WORKERS) as watch:
        while True:
            await able_workers(service, needs)
            claim, worker = await service.read(claims.place_of, name)
            if claim is None or not has_asked:
                has_asked = True
                await service.write(claims.claim, name, wish)
            elif worker is None or claim.device is None:
                reason = service.store.outlook.by_job.get(claims.id_of(name), "")
                lack = Rejection(503, "no_device", f"The endpoint has no device. {reason}".strip())
                await _wait(service, watch, deadline, replica, lack)
            elif not needs.are_met_by(worker.offer):
                detail = (
                    f"The endpoint's device is on {worker.name}, which cannot run this model. Give "
                    "that worker its extra or --allow-code, or serve it under another name."
                )
                raise Rejection(503, "no_worker", detail)
            elif link := service.serving.links.open_to(boot_of(worker.offer)):
                return link, claim.device
            elif service.deadline(0) < moves_at:
                await watch.wait(moves_at)
            else:
                await _wait(service, None, deadline, replica, _no_link(worker.name))
                await service.write(claims.move_from, name, worker.id)
                moves_at = service.deadline(_SECONDS_TO_COME_BACK)
            if service.signals.closed:
                raise shutting_down()


def _weights_bytes(session: Session, target: Target) -> int:
    """The least that they can take on a GPU. An adapter's file tells nothing of its base."""
    size_bytes, job = target.files[WEIGHTS].size_bytes, session.get(JobRow, target.job_id)
    if target.metadata.inputs.kind != "chat":
        return size_bytes
    if not (profile := job and job.memory_profile):
        return size_bytes // 2
    each = _BYTES_OF_A_LANGUAGE_WEIGHT[target.metadata.model.quantize]
    return int((profile.trained + profile.frozen) * each)


async def _wait(
    service: Runtime, watch: Watch | None, deadline: float, replica: Replica, lack: Rejection
) -> None:
    replica.waits_for = lack.detail
    if not (await watch.wait(deadline) if watch else service.deadline(0) < deadline):
        raise shutting_down() if service.signals.closed else lack


def _no_link(worker: str) -> Rejection:
    detail = (
        f"The worker {worker} does not answer. If it runs, see that no proxy in front of the "
        "service holds replies back."
    )
    return Rejection(503, "no_worker", detail)
