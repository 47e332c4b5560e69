"""How much memory a job takes on each device, from what a worker has traced of its model. Pure."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import Field

from trainport.defaults import strategy_on
from trainport.kinds import STRATEGIES, Strategy
from trainport.resources import Resource
from trainport.spec import Accelerator, ResolvedSpec

Size = Annotated[int, Field(ge=0, lt=2**60)]

# With nf4, every 64 weights share a scale in fp32.
_QUANTISED_BYTES = {"int8": 1, "nf4": 0.5 + 4 / 64}
_OPTIMIZER_STATES = {"sgd": 0, "adam": 2, "adamw": 2, "muon": 0}
# Norms and losses stay in fp32.
_ACTIVATIONS_IN_16_BITS = 0.65
# How much of the weights, and of the activations, is counted when a job is to be refused.
_SURE_OF_STATE, _SURE_OF_ACTIVATIONS = 0.95, 0.5


class Activations(Resource):
    """The most bytes that the largest micro-batch of so many rows has alive at once."""

    rows: Annotated[int, Field(ge=1)]
    training: Size
    checkpointed: Size
    validating: Size


class MemoryProfile(Resource):
    """What a worker found. It holds for any strategy, optimizer and number of devices."""

    accelerator: Accelerator
    in_16_bits: bool
    """Whether the activations are those of mixed precision."""
    trained: Size
    """This and the next six count parameters."""
    frozen: Size = 0
    largest_tensor: Size = 0
    largest_block: Size = 0
    outside_blocks: Size = 0
    linear: Size = 0
    """In the layers that `model.quantize` would shrink."""
    adapter: Size = 0
    """What `model.lora: true` would train in place of `trained`; 0 if that is no option."""
    parameter_bytes: Annotated[float, Field(gt=0, le=16)] = 4
    """Other than 4 only where a user's model has chosen a type."""
    buffer_bytes: Size = 0
    activations: Annotated[list[Activations], Field(max_length=8)] = []
    """By rising rows. Empty if the model cannot run without real numbers."""

    def activation_bytes(self, rows: int, kind: str) -> float:
        """Along the line through the nearest two that were traced."""
        points = [(0, 0), *((each.rows, getattr(each, kind)) for each in self.activations)]
        if len(points) == 1:
            return 0
        above = min(bisect_left(points, (rows, 0)), len(points) - 1)
        (low_rows, low), (high_rows, high) = points[above - 1], points[above]
        return float(low + max(0, high - low) * (rows - low_rows) / max(1, high_rows - low_rows))


@dataclass(frozen=True)
class Setup:
    """The settings of a job that its memory depends on."""

    strategy: Strategy
    devices: int
    batch_size: int
    micro_batch_size: int
    activation_checkpointing: bool
    in_16_bits: bool
    lora: bool
    quantize: str | None
    optimizer_states: int
    deterministic: bool
    validates: bool

    @classmethod
    def of(cls, spec: ResolvedSpec, profile: MemoryProfile, devices: int) -> Self:
        """As it would run on so many devices, if memory had no say."""
        strategy = strategy_on(spec.parallel, devices)
        ranks = STRATEGIES[strategy].ranks(devices)
        is_16 = spec.precision in ("bf16", "fp16")
        return cls(
            strategy=strategy,
            devices=devices,
            batch_size=spec.batch_size,
            micro_batch_size=spec.micro_batch_size or math.ceil(spec.batch_size / ranks),
            activation_checkpointing=bool(spec.activation_checkpointing),
            in_16_bits=profile.in_16_bits if spec.precision == "auto" else is_16,
            lora=bool(spec.model.lora),
            quantize=spec.model.quantize,
            optimizer_states=optimizer_states(spec),
            deterministic=spec.deterministic,
            validates=bool(spec.dataset.validation),
        )

    def with_size(self, rows: int) -> Self:
        return replace(self, micro_batch_size=rows)


@dataclass(frozen=True)
class Estimate:
    """In bytes, on the fullest device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    """Less than their sum where gradients take the place of activations."""
    at_least: int
    """What it cannot do without, even if the estimate is off."""


def optimizer_states(spec: ResolvedSpec) -> int:
    """How many numbers the optimizer keeps for each weight."""
    return _OPTIMIZER_STATES[spec.optimizer.name] + bool(spec.optimizer.momentum)


def estimate(profile: MemoryProfile, setup: Setup) -> Estimate:
    kind = STRATEGIES[setup.strategy]
    ranks = kind.ranks(setup.devices)
    shards = ranks if kind.shards else 1
    trained, frozen = _parameter_bytes(profile, setup)
    weights = (trained + frozen) / shards + profile.buffer_bytes
    gradients = trained / shards
    optimizer = setup.optimizer_states * gradients
    training, validating = _activation_bytes(profile, setup)
    at_least = weights + optimizer + max(gradients, _SURE_OF_ACTIVATIONS * training)

    count = max(1, profile.trained + profile.frozen)
    exact_sums = 2 * gradients * setup.deterministic
    if kind.shards:
        gathered, unreduced = _whole_blocks(profile, trained / count, frozen / count, setup)
        weights += gathered
        gradients += unreduced
        step = gradients + training
    else:
        # Autocast keeps a 16-bit copy of each trained weight for the backward pass.
        training += trained / 2 * setup.in_16_bits
        accumulates = setup.micro_batch_size * ranks < setup.batch_size
        if (accumulates or kind.rank_per_device) and not setup.deterministic:
            # Each new gradient is added to, or copied into, one that is there throughout.
            newest = min(trained, profile.largest_tensor * profile.parameter_bytes)
            step = gradients + _overlap(training, newest)
        else:
            step = _overlap(training, gradients)
    peak = weights + optimizer + exact_sums + max(step, validating)
    # The threads of dp on a CPU are one process, whose memory its slots bear together.
    bearers = setup.devices // ranks if profile.accelerator == "cpu" else 1
    parts = weights, gradients + exact_sums, optimizer, max(training, validating), peak
    return Estimate(*(round(each / bearers) for each in (*parts, _SURE_OF_STATE * at_least)))


def _parameter_bytes(profile: MemoryProfile, setup: Setup) -> tuple[float, float]:
    """Of the trained and of the frozen parameters."""
    trained, frozen, size = profile.trained, profile.frozen, profile.parameter_bytes
    if not setup.lora:
        return trained * size, frozen * size
    if profile.adapter:  # It was traced without one.
        trained, frozen = profile.adapter, frozen + trained
    plain = 2 if setup.in_16_bits else 4
    linear = _QUANTISED_BYTES[setup.quantize] if setup.quantize else plain
    return trained * size, profile.linear * linear + max(0, frozen - profile.linear) * plain


def _activation_bytes(profile: MemoryProfile, setup: Setup) -> tuple[float, float]:
    """In training and in validation, which takes twice the rows at once."""
    rows = setup.micro_batch_size
    if STRATEGIES[setup.strategy].cuts_rows and profile.accelerator == "cuda":
        rows = math.ceil(rows / setup.devices)
    kind = "checkpointed" if setup.activation_checkpointing else "training"
    scale = _ACTIVATIONS_IN_16_BITS ** (setup.in_16_bits - profile.in_16_bits)
    validating = profile.activation_bytes(2 * rows, "validating") * setup.validates
    return scale * profile.activation_bytes(rows, kind), scale * validating


def _whole_blocks(
    profile: MemoryProfile, trained_bytes: float, frozen_bytes: float, setup: Setup
) -> tuple[float, float]:
    """The weights and gradients that fsdp has whole, given the bytes of a mean parameter."""
    block, rest = profile.largest_block, profile.outside_blocks
    return (trained_bytes + frozen_bytes) * (rest + 2 * block), trained_bytes * (rest + 2 * block)


def _overlap(shrinking: float, growing: float) -> float:
    """The backward pass frees activations as it makes gradients, at a pace of each model's own."""
    return max(shrinking, growing) + min(shrinking, growing) / 2


def in_words(size_bytes: float) -> str:
    if size_bytes < 1e9:
        return f"{math.ceil(size_bytes / 1e6):,} MB"
    return f"{size_bytes / 1e9:,.1f} GB"
