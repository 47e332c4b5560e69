import json

import pytest

from trainport.cli.output import Failure
from trainport.cli.spec_file import read_spec

SPEC = {"name": "café", "dataset": "mnist", "optimizer": {"lr": 0.001}}
TEXTS = {
    "job.json": json.dumps(SPEC, indent="\t", ensure_ascii=False),
    "job.yaml": "---\n# A job\nname: café\ndataset: mnist\noptimizer:\n  lr: 1e-3\n---\n",
}
BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(20)
)


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spec(str(tmp_path / name)).values

    return write_and_read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_spec_reads_the_same_however_it_was_saved(read, name, encoding, newline):
    content = TEXTS[name].replace("\n", newline).encode(encoding)
    assert read(name, content) == read("no-extension", content) == SPEC


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("-2.5E+2", -250.0),
        (".5", 0.5),
        ("10_000", 10_000),
        ("True", True),
        ("~", None),
        ("'1e-3'", "1e-3"),
        ("010", "010"),
        ("1:30", "1:30"),
        ("no", "no"),
        ("2024-01-31", "2024-01-31"),
        ("{0: 1, 1: 10}", {"0": 1, "1": 10}),
        ("[&base {a: 1, b: 2}, {b: 3, <<: *base}]", [{"a": 1, "b": 2}, {"a": 1, "b": 3}]),
    ],
)
def test_a_yaml_value_means_what_it_looks_like(read, written, value):
    assert read("job.yaml", f"field: {written}")["field"] == value


REFUSED = {
    "repeated.json": ('{"a": {"lr": 1,\n"b": [{"lr": 2}],\n"lr": 3}}', "line 3: a.lr .* line 1"),
    "repeated.yaml": ("epochs: 1\nseed: 0\n'epochs': 2", "line 3: epochs is also on line 1"),
    "comma.json": ('{"a": 1,\n"b": [1,]\n}', "line 2: .*no comma"),
    "indent.yaml": ("a:\n    b: 1\n  c: 2", "line 3: .*indentation"),
    "tab.yaml": ("a:\n\tb: 1", "line 2: .*spaces"),
    "pasted.yaml": ("a:\u00a01\nb: 2", "Line 1 has a no-break"),
    "fenced.json": ("```json\n{}\n```", "line 1: .*Remove the ```"),
    "control.yaml": ("a: 1\nb: \x1b", "line 2: .*control"),
    "latin.yaml": (b"a: 1\nname: caf\xe9", "line 2: .*UTF-8"),
    "two.yaml": ("a: 1\n---\na: 2", "line 3: A second document"),
    "object.yaml": ("a: !!python/name:os.getcwd", "line 1: .*tag"),
    "bomb.yaml": (BOMB, r"line \d+: This expands"),
    "long-aliases.yaml": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "line 2: This expands"),
    "cycle.yaml": ("a: &a [*a]", "line 1: .*itself"),
    "deep.yaml": ("a: " + "[" * 10_000, "nested"),
    "deep.json": ("[" * 100_000, "nested"),
    "digits.json": ('{"seed": ' + "9" * 5000 + "}", "digits"),
    "huge.json": (" " * 2**20 + "{}", "over 1 MiB"),
    "empty.json": ("\n", "is empty"),
    "list.yaml": ("- dataset: mnist", "does not hold a job"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(Failure, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(Failure, match="Cannot read"):
        read_spec(str(tmp_path / name))
