"""Submit a JSON spec with plain httpx and print its losses: with_httpx.py linear_ddp.json"""

import json
import os
import sys
from pathlib import Path

import httpx

if len(sys.argv) != 2:
    sys.exit("Give a JSON spec, such as examples/linear_ddp.json")
spec = json.loads(Path(sys.argv[1]).read_bytes())
url = os.environ.get("TRAINPORT_URL", "http://127.0.0.1:8000")
key = os.environ.get("TRAINPORT_API_KEY")
headers = {"Authorization": f"Bearer {key}"} if key else {}

with httpx.Client(base_url=url, headers=headers, timeout=60) as http:
    reply = http.post("/v1/jobs", json=spec)
    if reply.is_error:
        sys.exit(reply.json()["detail"])
    path = reply.headers["Location"]

    # Server-sent events, until the job ends.
    with http.stream("GET", f"{path}/stream") as stream:
        for line in stream.iter_lines():
            if line.startswith("data:"):
                event = json.loads(line.removeprefix("data:"))
                if event["type"] == "epoch":
                    print("Epoch {epoch}, Loss: {loss}".format_map(event["data"]), flush=True)

    job = http.get(path).json()
    if job["status"] != "succeeded":
        sys.exit(f"{job['id']} {job['status']}: {job['error'] or job['status_reason']}")
