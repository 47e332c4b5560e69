import json

import pytest

from tests.cli.commands import call
from tests.client.stand_ins import serving

SOURCE = "name = 'café'\n"


@pytest.fixture
def submit(cluster, tmp_path):
    """Submits a spec from another folder, and gives what arrived. A `code` is then refused."""

    def answer(exchange):
        if not exchange.path.startswith("/v1/jobs"):
            return exchange.reply(*exchange.ask(cluster.url))
        server.spec = json.loads(exchange.body)
        errors = [{"field": "model.code", "message": "Scripted."}]
        problem = {"title": "", "status": 422, "code": "", "detail": "", "errors": errors}
        return exchange.reply(422, json.dumps(problem).encode())

    def run(text, *flags):
        (tmp_path / "job.yaml").write_text(text)
        server.spec = None
        result = call("submit", tmp_path / "job.yaml", *flags, "--url", server.url, expect=2)
        return server.spec, result.stderr

    with serving(answer) as server:
        yield run


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    ],
)
def test_a_code_file_is_read_beside_the_spec_as_python_reads_it(submit, tmp_path, content):
    (tmp_path / "net.py").write_bytes(content)
    spec, message = submit("model:\n  class: Net\n  code_file: net.py\nscript: {code_file: net.py}")
    code = spec["script"]["code"]
    assert code.removeprefix("# coding: latin-1\n") == SOURCE
    assert spec == {"model": {"class": "Net", "code": code}, "script": {"code": code}}
    assert "line 3: model.code: Scripted." in message


@pytest.mark.parametrize(
    ("fields", "content", "advice"),
    [
        ("code_file: absent.py", b"", "Cannot read"),
        ("code_file: .", b"", "--bundle"),
        ("code_file: [net.py]", b"", "Give the path"),
        ("code_file: net.py, code: x", b"", "Remove one"),
        ("code_file: net.py", b"\n\n" + SOURCE.encode("latin-1"), "UTF-8"),
        ("code_file: net.py", SOURCE.encode("utf-16-le"), "UTF-8"),
        ("code_file: net.py", b"# coding: rot13\n", "UTF-8"),
        pytest.param("code_file: net.py", b"#" * 200_001, "200,000 characters", id="long"),
    ],
)
def test_a_code_file_that_cannot_be_used_is_refused(submit, tmp_path, fields, content, advice):
    (tmp_path / "net.py").write_bytes(content)
    spec, message = submit(f"epochs: 1\nloss: {{{fields}}}")
    assert spec is None
    assert "line 2: loss.code_file" in message
    assert advice in message


def test_a_bundle_goes_to_the_parts_without_a_code_file(submit, cluster, tmp_path):
    (tmp_path / "net.py").write_bytes(SOURCE.encode())
    text = "model: {class: net.Net}\nloss: {class: Loss, code_file: net.py}"
    spec, _ = submit(text, "--bundle", tmp_path)
    assert cluster.call("GET", f"/v1/files/{spec['model']['bundle']}").json()["size_bytes"]
    assert spec["loss"] == {"class": "Loss", "code": SOURCE}
