import importlib
import pkgutil

import benchmarks

NEED_AN_EXTRA = {"with_accelerate", "with_lightning", "with_trl"}


def test_every_benchmark_and_peer_finds_what_it_imports():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.peers.bare_model" in names
    for name in names:
        if name.rpartition(".")[2] not in NEED_AN_EXTRA:
            importlib.import_module(name)
