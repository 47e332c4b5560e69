"""Halving, whatever the order in which its trials finish."""

import random
from dataclasses import replace

import pytest

from trainport.groups import Halving
from trainport_service.groups.promotion import Standing, next_turns, rungs_of


def play(costs, epochs, max_parallel, chance):
    """The epochs that each trial trains, if each has the same cost at every rung."""
    halving = Halving()
    stops = [*rungs_of(halving, epochs), epochs]
    trials = {number: Standing(number, "waiting") for number in range(len(costs))}
    trained, running = [0] * len(costs), []
    while running := running + next_turns(list(trials.values()), max_parallel, halving.factor):
        assert len(running) <= max_parallel
        trials |= {number: replace(trials[number], status="running") for number in running}
        number = running.pop(chance.randrange(min(2, len(running))))
        reached = len(trials[number].costs)
        trained[number] = stops[reached]
        if trained[number] == epochs:
            trials[number] = replace(trials[number], status="succeeded")
        else:
            trials[number] = Standing(number, "waiting", [costs[number]] * (reached + 1))
    return trained


@pytest.mark.parametrize("epochs", [9, 10, 14, 20, 50, 100])
def test_the_best_of_16_reaches_the_end_on_at_most_two_fifths_of_the_epochs(epochs):
    chance = random.Random(0)
    for _ in range(50):
        costs = chance.sample(range(16), 16)
        trained = play(costs, epochs, 4, chance)
        assert trained[costs.index(0)] == epochs
        assert sum(trained) <= 0.4 * 16 * epochs


def test_a_free_device_does_not_wait_for_a_straggler():
    arrived = [Standing(number, "waiting", [number]) for number in (1, 2, 3)]
    assert next_turns([*arrived, Standing(4, "running")], max_parallel=4, factor=3) == [1]
