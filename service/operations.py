"""Adds to the application what a service needs to be run for long: logs, metrics, webhooks."""

from fastapi import FastAPI

from service.metrics import Metrics
from service.request_log import RequestLog
from service.routes import operations, webhooks
from service.runtime import Runtime
from service.webhooks.courier import deliver_webhooks


def install(app: FastAPI, runtime: Runtime) -> None:
    metrics = app.state.metrics = Metrics()
    build = app.build_middleware_stack
    # Around the whole stack: `add_middleware` would not see the reply to a fault in the service.
    app.build_middleware_stack = lambda: RequestLog(build(), metrics)  # type: ignore[method-assign]
    app.include_router(webhooks.router)
    app.include_router(operations.router)
    runtime.keep_running(deliver_webhooks)
