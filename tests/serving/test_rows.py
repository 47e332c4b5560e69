import os

from trainport.link import JSON_ROWS_FILE
from trainport_worker.programs.serving.requests import Request, Rows
from trainport_worker.runtime.serving import LocalPredict


def test_a_few_rows_get_a_path_also_on_a_python_from_conda(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    order = LocalPredict(id=1, model=2, manifest=None, contents={JSON_ROWS_FILE: b"[[7]]"})
    with Request(order.id, None, tmp_path) as request:
        assert Rows(order, request).json_rows.read_bytes() == b"[[7]]"
    assert not any(tmp_path.iterdir())
