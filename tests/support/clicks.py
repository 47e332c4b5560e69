"""A log of who chose what, with tastes to be learnt."""

import numpy as np


def clicks(users=60, items=40, tastes=4, each=6, seed=0):
    """User `u` mostly chooses the items `i` with `i % tastes == u % tastes`, some of them twice."""
    random, rows = np.random.default_rng(seed), []
    appeal = random.uniform(1, 3, items)
    for user in range(users):
        odds = appeal * np.where(np.arange(items) % tastes == user % tastes, 1, 0.02)
        chosen = random.choice(items, each + user % 3, replace=False, p=odds / odds.sum())
        rows += [{"who": user, "what": f"item-{item}"} for item in (*chosen, *chosen[: user % 2])]
    return rows


def recommend(cluster, job, **asked):
    return cluster.call("POST", f"/v1/jobs/{job['id']}/recommend", json=asked).json()["data"]


def items_in(answer):
    return [each["item"] for each in answer["items"]]
