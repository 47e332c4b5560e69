"""`make demo`: start Trainport, train one job under DP and under DDP, show the losses, stop."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainport import Client, TrainportError

# Any other setting, such as a database's address, could lead the demo to real data.
KEPT_SETTINGS = ("TRAINPORT_GPUS", "TRAINPORT_CPU_DEVICES")


@contextmanager
def running_trainport(folder: Path) -> Iterator[str]:
    """Run `trainport up` on a free port, and yield its address."""
    command = [sys.executable, "-m", "trainport", "up", "--port", "0", "--data-dir", str(folder)]
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in KEPT_SETTINGS or not name.startswith("TRAINPORT_")
    }
    log = folder / "up.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as up,
    ):
        try:
            for line in up.stdout or ():
                if address := re.search(r"API: +(\S+)", line):
                    yield address[1]
                    return
            sys.exit(f"Trainport did not start:\n{log.read_text()}")
        finally:
            up.terminate()
            up.wait()


def train(client: Client, strategy: str) -> list[float]:
    spec = json.loads(Path(__file__).with_name(f"linear_{strategy}.json").read_text())
    print(f"\nPOST {client.url}/v1/jobs\n{json.dumps(spec)}")
    job = client.submit(spec)
    losses = {}
    for event in client.stream(job.id):
        if event.type == "epoch" and event.data.loss is not None:
            losses[event.data.epoch] = event.data.loss
            print(f"  Epoch {event.data.epoch:2}, Loss: {event.data.loss:.6f}", flush=True)
    job = client.job(job.id)
    if job.status != "succeeded" or job.placement is None:
        sys.exit(f"{job.id} {job.status}: {job.error or job.status_reason}")
    print(f"Succeeded under {strategy.upper()} on {', '.join(job.placement.workers[0].devices)}.")
    return list(losses.values())


def main() -> None:
    print("Starting the service and a worker ...", flush=True)
    with (
        tempfile.TemporaryDirectory(prefix="trainport-demo-") as folder,
        running_trainport(Path(folder)) as url,
        Client(url) as client,
    ):
        dp, ddp = train(client, "dp"), train(client, "ddp")
    gap = max(abs(one - other) for one, other in zip(dp, ddp, strict=True))
    print(f"\nThe losses under DP and DDP differ by at most {gap:.1e}.")
    print("Trainport has stopped. `make serve` starts one that stays.")


if __name__ == "__main__":
    try:
        main()
    except TrainportError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
