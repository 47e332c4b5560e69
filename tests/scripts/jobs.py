"""Writing a script in a test."""

import io
import textwrap
import zipfile

from tests.support.cluster import wait_until

HEADER = """\
import os, signal, sys, time
from pathlib import Path
RANK = int(os.environ.get("RANK", 0))
DATA, OUT, KEPT = [Path(os.getenv(f"TRAINPORT_{n}_DIR")) for n in ("DATASET","OUTPUT","CHECKPOINT")]
"""

# Counts from 0, trains two epochs in each attempt, and then waits, unless it has done `last`.
RESUMING = """
    state = KEPT / "deep" / "epoch"
    start = int(state.read_text()) if state.exists() else 0
    print("starting at", start)
    for epoch in range(start, start + 2):
        print(f"Epoch {epoch}, Loss: {1 / (epoch + 1)}")
    if RANK == 0:
        time.sleep(0.3 * ("RANK" in os.environ))
        state.parent.mkdir(exist_ok=True)
        state.write_text(str(start + 2))
    print("saved", start + 2)
    if start + 2 < int(sys.argv[1]):
        time.sleep(600)
"""


def script(code, **fields):
    return {"script": {"code": HEADER + textwrap.dedent(code), **fields}}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def bundle(cluster, files):
    return cluster.call("POST", "/v1/files", files={"file": ("a.zip", zipped(files))}).json()["id"]


def until_logged(cluster, job_id, words):
    wait_until(lambda: words in cluster.logs(job_id), f"{words!r} in the log")


def order(cluster, verb, job_id):
    cluster.call("POST", f"/v1/jobs/{job_id}/{verb}")
    return cluster.wait(job_id)


def artifacts(cluster, job_id):
    listed = cluster.call("GET", f"/v1/jobs/{job_id}/artifacts").json()["data"]
    return [artifact["name"] for artifact in listed]


def losses(job):
    return {each["epoch"]: each["loss"] for each in job["losses"]}
