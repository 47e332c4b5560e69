"""The least that FastAPI and SQLModel need to read and to insert a row of our table of jobs.

It has the service's own engines and server, so the durability is the same.
"""

import secrets
import socket
import time
from datetime import UTC, datetime
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException
from sqlmodel import Session

from trainport.resources import Progress
from trainport.settings import ServiceSettings
from trainport_service.database.opening import Database, open_database
from trainport_service.tables import JobRow


def create_app(database: Database) -> FastAPI:
    app = FastAPI()

    @app.get("/v1/jobs/{job_id}")
    def get_job(job_id: str) -> JobRow:
        with Session(database.reader) as session:
            if job := session.get(JobRow, job_id):
                return job
        raise HTTPException(404)

    @app.get("/async/v1/jobs/{job_id}")
    async def get_job_on_the_loop(job_id: str) -> JobRow:
        return get_job(job_id)

    @app.post("/v1/jobs", status_code=201)
    def insert_job(spec: dict[str, Any]) -> JobRow:
        job = JobRow(
            id=f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(3)}",
            owner="local",
            submitted_spec=spec,
            spec=spec,
            status="queued",
            niceness=0,
            progress=Progress(epoch=0, epochs=spec["epochs"], step=0),
            created_at=datetime.now(UTC),
        )
        with Session(database.writer, expire_on_commit=False) as session:
            session.add(job)
            session.commit()
        return job

    return app


def main() -> None:
    with (
        open_database(ServiceSettings()) as database,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(create_app(database), log_level="warning", access_log=False)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
