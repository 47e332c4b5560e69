"""The benchmarks of the service still run. Their figures are not judged here."""

import pytest

from benchmarks import load, scale, streams
from benchmarks.harness import Bench


@pytest.mark.parametrize(("benchmark", "targets"), [(load, 2), (streams, 4), (scale, 1)])
def test_a_quick_run_reaches_every_verdict(benchmark, targets, tmp_path, capsys):
    benchmark.run(Bench(tmp_path, trials=1, datasets_dir=None, megabytes=None, quick=True))
    printed = capsys.readouterr().out
    assert printed.count("  target, ") == targets
    assert "no lease lapses: MISSED" not in printed
