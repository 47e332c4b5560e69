"""A real MLflow server on loopback, read through its REST API."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx

from tests.support.cluster import clean_environment, wait_until


class Mlflow:
    def __init__(self, folder):
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._http = httpx.Client(
            base_url=f"{self.url}/api/2.0/mlflow", trust_env=False, timeout=90
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._http.close()
        self.kill()

    def start(self):
        """As `mlflow server` does, which would import all of MLflow once more on its way there."""
        variables = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self._folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": str(self._folder / "artifacts"),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        app = ["mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", str(self.port)]
        with (self._folder / "mlflow.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", *app],
                env=clean_environment() | variables,
                cwd=self._folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait(self):
        def answers():
            assert self._process.poll() is None, (self._folder / "mlflow.log").read_text()
            with suppress(httpx.TransportError):
                return self._http.get("experiments/get", params={"experiment_id": 0}).is_success

        wait_until(answers, "MLflow to answer", timeout=150)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def post(self, path, **body):
        return self._http.post(path, json=body).raise_for_status().json()

    def runs(self, job_id, view="ACTIVE_ONLY"):
        """Each as its `info`, with dicts of `params`, `tags` and `metrics`."""
        experiments = self.post("experiments/search", max_results=10, view_type="ALL")
        found = self.post(
            "runs/search",
            experiment_ids=[each["experiment_id"] for each in experiments["experiments"]],
            filter=f"tags.`trainport.job_id` = '{job_id}'",
            run_view_type=view,
        )
        return [
            run["info"]
            | {
                kind: {each["key"]: each["value"] for each in run["data"].get(kind, [])}
                for kind in ("params", "tags", "metrics")
            }
            for run in found.get("runs", [])
        ]

    def history(self, run, key):
        params = {"run_id": run["run_id"], "metric_key": key}
        found = self._http.get("metrics/get-history", params=params).raise_for_status().json()
        return sorted((each.get("step", 0), each["value"]) for each in found.get("metrics", []))
