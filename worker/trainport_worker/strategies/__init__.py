"""Strategies: how a model is spread over a job's devices, and how its gradients come together."""

from trainport_worker.runtime.registry import find_kinds
from trainport_worker.strategies.strategy import Strategy

STRATEGIES = find_kinds(__name__, Strategy)
