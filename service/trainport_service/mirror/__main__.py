"""The mirror's process. It reads the service's settings, and then answers one order at a time."""

import os
import select
import sys
import threading

from trainport.concealment import conceal_but_keep
from trainport.settings import MLFLOW_SECRETS, ServiceSettings
from trainport_service.database.opening import connect
from trainport_service.mirror.messages import Order

NICENESS = 10
_FIXED = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    # A repeat of a call whose reply was lost would make a second run.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def main() -> None:
    os.nice(NICENESS)
    conceal_but_keep(*MLFLOW_SECRETS)
    os.environ.update(_FIXED)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115  MLflow prints a link to each run.
    threading.Thread(target=_die_with_the_service, daemon=True).start()
    settings = ServiceSettings.model_validate_json(sys.stdin.readline())

    from trainport_service.mirror.runs import Runs  # MLflow reads its variables on import.

    with connect(settings, alone=False) as database:
        runs = Runs(settings, database.reader)
        for line in sys.stdin:
            print(runs.answer(Order.model_validate_json(line)).model_dump_json(), file=replies)


def _die_with_the_service() -> None:
    """At once, or this process and the next service's would both write to a run."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP | select.POLLRDHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
