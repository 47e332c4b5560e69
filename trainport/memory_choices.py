"""What is chosen so that a job fits its devices, and what its owner is advised to change. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from trainport.defaults.parallel import why_not
from trainport.kinds import STRATEGIES, is_language
from trainport.memory import MemoryProfile, Setup, estimate, in_words
from trainport.resources import Memory
from trainport.spec import MAX_DEVICES, ResolvedSpec

USABLE_SHARE = 0.9
"""The rest of a device is left to CUDA's context and libraries, and to the allocator's gaps."""
_MAX_ADVICE = 4


@dataclass(frozen=True)
class Room:
    """The devices that a job has, or would get."""

    devices: int
    device_bytes: int
    """Of the smallest."""
    most_devices: int = 0
    """How many of that size the cluster has. 0 for CPU slots, of which more bring no memory."""
    has_bf16: bool = True

    def takes(self, profile: MemoryProfile, setup: Setup) -> bool:
        return estimate(profile, setup).peak <= USABLE_SHARE * self.device_bytes


def may_shard(spec: ResolvedSpec, devices: int) -> bool:
    return spec.parallel.strategy == "auto" and devices > 1 and not why_not("fsdp", spec)


def most_frugal(spec: ResolvedSpec, profile: MemoryProfile, devices: int) -> Setup:
    """Where recovery from out-of-memory would end."""
    asked = Setup.of(spec, profile, devices)
    return replace(
        asked,
        strategy="fsdp" if may_shard(spec, devices) else asked.strategy,
        micro_batch_size=1,
        activation_checkpointing=spec.activation_checkpointing is not False,
        in_16_bits=asked.in_16_bits or spec.precision == "auto",
    )


def choose(spec: ResolvedSpec, profile: MemoryProfile, room: Room, *, may_cut: bool) -> Setup:
    """The first that fits, or else the most frugal, changing only what the spec leaves open.

    `may_cut` opens the size of the micro-batches.
    """
    asked = Setup.of(spec, profile, room.devices)
    strategies = [asked.strategy, *["fsdp"] * may_shard(spec, room.devices)]
    recomputing = [asked.activation_checkpointing]
    recomputing += [True] * (spec.activation_checkpointing is None)
    options = [
        replace(asked, strategy=strategy, activation_checkpointing=again, micro_batch_size=size)
        for again in recomputing
        for strategy in strategies
        for size in _halves(asked.micro_batch_size)
    ]
    fitting = [setup for setup in options if room.takes(profile, setup)] or options[-1:]
    if may_cut:
        return fitting[0]
    # If none fits at that size, recovery will cut it, and the rest is to suit what it comes to.
    uncut = (setup for setup in fitting if setup.micro_batch_size == asked.micro_batch_size)
    return next(uncut, fitting[0].with_size(asked.micro_batch_size))


def applied(spec: ResolvedSpec, asked: Setup, chosen: Setup) -> ResolvedSpec:
    changes: dict[str, object] = {"micro_batch_size": chosen.micro_batch_size}
    if chosen.activation_checkpointing != asked.activation_checkpointing:
        changes["activation_checkpointing"] = True
    if chosen.strategy != asked.strategy:
        changes["parallel"] = spec.parallel.model_copy(update={"strategy": chosen.strategy})
    return spec.model_copy(update=changes)


def report(spec: ResolvedSpec, profile: MemoryProfile, room: Room | None) -> Memory:
    """A dry run's `memory`. Without `room`, no worker tells how much it has."""
    parallel = spec.parallel
    setup = Setup.of(
        spec, profile, parallel.nodes if parallel.devices == "all" else parallel.devices
    )
    if room:
        setup = choose(spec, profile, room, may_cut=spec.micro_batch_size is None)
    found, fits = estimate(profile, setup), room and room.takes(profile, setup)
    if room and not fits:  # Then what was asked for says more than a last resort.
        setup = replace(Setup.of(spec, profile, room.devices), strategy=setup.strategy)
        found = estimate(profile, setup)
    return Memory(
        bytes_per_device=found.peak,
        weights=found.weights,
        gradients=found.gradients,
        optimizer=found.optimizer,
        activations=found.activations if profile.activations else None,
        fits=fits,
        advice=advice(spec, profile, room) if room and not fits else [],
        device_bytes=room.device_bytes if room else None,
        devices=setup.devices,
        strategy=setup.strategy,
        micro_batch_size=setup.micro_batch_size,
        activation_checkpointing=setup.activation_checkpointing,
    )


def advice(spec: ResolvedSpec, profile: MemoryProfile, room: Room) -> list[str]:
    """Sets of changes that would each fit, with none in them to spare. The smallest come first."""
    asked = Setup.of(spec, profile, room.devices)
    levers = _levers(spec, profile, room)
    found: dict[frozenset[str], Setup] = {}
    for count in range(len(levers) + 1):
        for names in map(frozenset, combinations(levers, count)):
            lacks_lora = "quantize" in names and "lora" in set(levers) - names
            if lacks_lora or any(smaller <= names for smaller in found):
                continue
            options = _pulled(spec, asked, names, range(room.devices, _most(room) + 1))
            if setup := next((each for each in options if room.takes(profile, each)), None):
                found[names] = setup
    said = [_set(asked, setup, profile, room) for setup in found.values()][:_MAX_ADVICE]
    if room.most_devices and "fsdp" in levers and not any(n <= {"fsdp"} for n in found):
        more = range(room.most_devices + 1, MAX_DEVICES + 1)
        options = _pulled(spec, asked, frozenset({"fsdp"}), more)
        if setup := next((each for each in options if room.takes(profile, each)), None):
            said.append(f"Add devices of this size. {_set(asked, setup, profile, room)}")
    inputs = "a lower dataset.max_length" if is_language(spec.task) else "smaller inputs"
    return said or [f"Use a smaller model, {inputs}, or devices with more memory."]


def changes_in_words(asked: Setup, setup: Setup, *, has_bf16: bool = True) -> str:
    """They must differ."""
    words = {
        "strategy": f"parallel.strategy to {setup.strategy}",
        "devices": f"parallel.devices to {setup.devices}",
        "in_16_bits": f"precision to {'bf16' if has_bf16 else 'fp16'}",
        "lora": "model.lora to true",
        "quantize": f"model.quantize to {setup.quantize}",
        "activation_checkpointing": "activation_checkpointing to true",
        "micro_batch_size": f"micro_batch_size to {setup.micro_batch_size}",
    }
    *first, last = (words[name] for name in words if getattr(asked, name) != getattr(setup, name))
    return f"{', '.join(first)} and {last}" if first else last


def _set(asked: Setup, setup: Setup, profile: MemoryProfile, room: Room) -> str:
    if setup.devices != asked.devices:  # No rank gets more than its share of a batch anyway.
        share = math.ceil(setup.batch_size / setup.devices)
        asked = asked.with_size(min(share, asked.micro_batch_size))
    changes = changes_in_words(asked, setup, has_bf16=room.has_bf16)
    return f"Set {changes} ({in_words(estimate(profile, setup).peak)} on each device)."


def _levers(spec: ResolvedSpec, profile: MemoryProfile, room: Room) -> list[str]:
    asked = Setup.of(spec, profile, room.devices)
    is_open = {
        "activation_checkpointing": not asked.activation_checkpointing,
        "fsdp": not why_not("fsdp", spec),
        "16 bits": not asked.in_16_bits,
        "lora": not asked.lora and profile.adapter,
        "quantize": asked.quantize != "nf4" and profile.linear,
    }
    return [name for name in is_open if is_open[name]]


def _pulled(
    spec: ResolvedSpec, asked: Setup, names: frozenset[str], counts: range
) -> Iterator[Setup]:
    """With these levers pulled: on the fewest devices first, and with the largest micro-batches."""
    setup = replace(
        asked,
        activation_checkpointing=asked.activation_checkpointing
        or "activation_checkpointing" in names,
        in_16_bits=asked.in_16_bits or "16 bits" in names,
        lora=asked.lora or "lora" in names,
        quantize="nf4" if "quantize" in names else asked.quantize,
    )
    spreads = [setup]
    if "fsdp" in names:
        spec = spec.model_copy(
            update={"model": spec.model.model_copy(update={"quantize": setup.quantize})}
        )
        usual = (n for n in counts if n in (counts[0], counts[-1]) or n.bit_count() == 1)
        spreads = [replace(setup, strategy="fsdp", devices=n) for n in usual if n > 1]
        spreads *= not why_not("fsdp", spec)
    for spread in spreads:
        share = math.ceil(spread.batch_size / STRATEGIES[spread.strategy].ranks(spread.devices))
        yield from map(spread.with_size, _halves(min(share, spread.micro_batch_size)))


def _most(room: Room) -> int:
    return max(room.devices, room.most_devices)


def _halves(size: int) -> Iterator[int]:
    yield size
    while size > 1:
        yield (size := math.ceil(size / 2))
