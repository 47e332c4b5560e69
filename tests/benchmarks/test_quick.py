"""The benchmarks of the service still run and judge what they measured, however fast that was."""

import re
import subprocess
import sys

import pytest

from tests.cli.commands import ROOT

NUMBER = r"([\d,.]+)"


@pytest.fixture(scope="module")
def printed():
    """What each benchmark printed."""
    command = [sys.executable, "-m", "benchmarks", "--quick", "load", "streams", "scale"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return {part.partition(":")[0]: part for part in result.stdout.split("\n== ")[1:]}


def figures(text, label):
    return [float(found.replace(",", "")) for found in re.findall(f"{label} +{NUMBER}", text)]


def assert_judged(text, target, measured, better_of):
    judged = re.findall(f"target, [a-z ]*{NUMBER} {target}: (met|MISSED)", text)
    assert measured
    for figure, (bound, outcome) in zip(measured, judged, strict=True):
        assert figure > 0
        if figure != float(bound):  # Before it was rounded, it may have been on either side.
            assert (outcome == "met") == (better_of(figure, float(bound)) == figure), text


def test_load_sets_our_rate_against_the_bare_routes(printed):
    text = printed["load"]
    ours, bare = figures(text, ", Trainport"), figures(text, ", bare route")
    ratios = figures(text, "against the bare route")
    assert len(ratios) == 2
    for ratio, our_rate, bare_rate in zip(ratios, ours, bare, strict=True):
        # Rates are rounded to whole numbers, and ratios to hundredths.
        assert (our_rate - 0.5) / (bare_rate + 0.5) - 0.005 <= ratio
        assert ratio <= (our_rate + 0.5) / (bare_rate - 0.5) + 0.005
    assert_judged(text, "times the bare route", ratios, better_of=max)


def test_streams_judges_the_tail_of_its_delays(printed):
    text = printed["streams"]
    typical, tails = figures(text, "typical delay"), figures(text, "delay at p99")
    assert [usual <= tail for usual, tail in zip(typical, tails, strict=True)] == [True, True]
    assert_judged(text, "ms at p99", tails, better_of=min)


def test_scale_judges_its_worst_request(printed):
    ratios = figures(printed["scale"], "against a tenth")
    assert len(ratios) == 6
    assert_judged(printed["scale"], "times", [max(ratios)], better_of=min)
