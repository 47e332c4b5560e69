"""What the oldest Python that we allow gets wrong, and a newer one would never show."""

import re

from tests.cli.commands import ROOT


def opening_of(line, closing):
    depth = 0
    for place in range(closing, -1, -1):
        depth += {")": 1, "(": -1}.get(line[place], 0)
        if not depth:
            return line[place : place + 3]
    return None


def test_a_group_that_repeats_possessively_is_atomic():
    """Else `re` in 3.11.2, which Debian 12 has, keeps the position of the try that failed."""
    found = [
        (opening_of(line, repeat.start()), f"{file.name}: {line.strip()}")
        for folder in ("trainport", "service", "worker")
        for file in (ROOT / folder).rglob("*.py")
        for line in file.read_text().splitlines()
        for repeat in re.finditer(r"(?<!\\)\)([*+?]|\{[\d,]+\})\+", line)
    ]
    assert found
    assert [place for opening, place in found if opening != "(?>"] == []
