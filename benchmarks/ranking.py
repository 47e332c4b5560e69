"""NDCG@10 of the default ranking job against a tuned ALS (the `implicit` package) and popularity,
on MovieLens read as clicks and on a generated log of many users with short histories.

Each trial holds out a fifth of the pairs. ALS takes the best of its grid on those very pairs, and
the job its best epoch. All sides are scored here, by the same code, from their lists of ten items.
Nothing is timed.
"""

import importlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, CannotRun, judge, require, show, upload_dataset
from tests.support.cluster import Cluster

TRIALS = 3
_DEPTH = 10
_HELD_OUT = 0.2
_LONGEST_SECONDS = 3600
# Factors, the weight of a click, and the regularisation: around the best of a wider search.
_GRIDS = {
    "MovieLens": [(64, 3, 30), (128, 2, 18), (256, 2, 13), (256, 2, 16), (512, 2, 15)],
    "generated": [(8, 10, 50), (12, 20, 140), (16, 10, 80), (16, 20, 170), (16, 40, 350)],
}

Lists = dict[int, list[int]]


def run(bench: Bench) -> None:
    with bench.cluster(1) as cluster:
        for name, pairs in _logs(bench):
            print(f"{name}: {len(pairs):,} pairs")
            trials = [_trial(bench, cluster, name, pairs, seed) for seed in range(bench.trials)]
            sides = {side: [trial[side] for trial in trials] for side in trials[0]}
            for side, scores in sides.items():
                show(f"  {side}", scores, "NDCG@10", digits=4)
            own, als, popular = (
                statistics.mean(sides[side]) for side in ("Trainport", "ALS", "popularity")
            )
            judge(f"at least ALS's mean: {own / als:.3f} times", met=own >= als)
            judge(f"1.3 times popularity's: {own / popular:.2f} times", met=own >= 1.3 * popular)


def _logs(bench: Bench) -> Iterator[tuple[str, np.ndarray]]:
    if not (bench.quick or bench.generated):
        if bench.data is None or not (path := bench.data / "movielens" / "ratings.csv").is_file():
            raise CannotRun("movielens/ratings.csv is needed. Give --data a folder that has it.")
        yield "MovieLens", np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=(0, 1))
    yield "generated", _generate(bench.size(5000, 300), bench.size(1500, 100))


def _generate(users: int, items: int) -> np.ndarray:
    """Tastes and items are points in 8 dimensions, and popularity has a long tail."""
    random = np.random.default_rng(0)
    match = random.normal(size=(users, 8)) @ random.normal(size=(8, items))
    appeal = 0.6 * match + random.normal(size=items) + random.gumbel(size=match.shape)
    counts = 3 + random.exponential(9, users).astype(int)
    return np.argwhere((-appeal).argsort(1).argsort(1) < counts[:, None])


def _trial(
    bench: Bench, cluster: Cluster, log: str, pairs: np.ndarray, seed: int
) -> dict[str, float]:
    is_held_out = np.random.default_rng(seed).random(len(pairs)) < _HELD_OUT
    train, held_out = pairs[~is_held_out], pairs[is_held_out]
    seen = _by_user(train)
    wanted = {user: items for user, items in _by_user(held_out).items() if user in seen}
    ids = [
        upload_dataset(cluster, _saved(part, bench.folder / f"{name}.csv"))["id"]
        for name, part in {"train": train, "held-out": held_out}.items()
    ]
    dataset = {"id": ids[0], "validation": ids[1], "user": "user", "item": "item"}
    job = cluster.run({"dataset": dataset, "seed": seed}, _LONGEST_SECONDS)
    answers = cluster.call("POST", f"/v1/jobs/{job['id']}/recommend", json={"users": [*wanted]})
    lists = {row["user"]: [each["item"] for each in row["items"]] for row in answers.json()["data"]}
    own, told = _ndcg(lists, wanted), job["best"]["metrics"]["val_ndcg_at_10"]
    require(f"the job's own figure, {told:.4f}, is that of its lists", abs(own - told) < 1e-4)
    by_count = [item for item, _ in Counter(train[:, 1].tolist()).most_common()]
    popular = {
        user: [*islice((item for item in by_count if item not in seen[user]), _DEPTH)]
        for user in wanted
    }
    grid = {each: _ndcg(_als(train, [*wanted], *each), wanted) for each in _GRIDS[log]}
    best = max(grid, key=grid.__getitem__)
    print(f"  seed {seed}: {own:.4f}, and ALS {grid[best]:.4f} at {best}", flush=True)
    return {
        "Trainport": own,
        "Trainport's last epoch": cluster.metrics(job["id"])[-1]["metrics"]["val_ndcg_at_10"],
        "ALS": grid[best],
        "popularity": _ndcg(popular, wanted),
    }


def _als(train: np.ndarray, users: list[int], factors: int, weight: int, penalty: int) -> Lists:
    try:
        als, sparse = map(importlib.import_module, ("implicit.cpu.als", "scipy.sparse"))
    except ImportError as error:
        raise CannotRun("ALS needs the bench extra.") from error
    items, columns = np.unique(train[:, 1], return_inverse=True)
    clicks = sparse.csr_matrix((np.ones(len(train), np.float32), (train[:, 0], columns)))
    with importlib.import_module("threadpoolctl").threadpool_limits(1):
        model = als.AlternatingLeastSquares(factors, penalty, weight, num_threads=1, random_state=0)
        model.fit(clicks, show_progress=False)
        best, _ = model.recommend(users, clicks[users], _DEPTH)
    return dict(zip(users, items[best].tolist(), strict=True))


def _ndcg(lists: Lists, wanted: dict[int, set[int]]) -> float:
    gains = (1 / np.log2(np.arange(2, 2 + _DEPTH))).tolist()
    scores: list[float] = [
        sum(gain for gain, item in zip(gains, lists[user], strict=True) if item in items)
        / sum(gains[: len(items)])
        for user, items in wanted.items()
    ]
    return statistics.mean(scores)


def _by_user(pairs: np.ndarray) -> dict[int, set[int]]:
    found = defaultdict(set)
    for user, item in pairs.tolist():
        found[user].add(item)
    return dict(found)


def _saved(pairs: np.ndarray, path: Path) -> Path:
    np.savetxt(path, pairs, "%d", ",", header="user,item", comments="")
    return path
