"""Puts the application together."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from trainport.version import __version__
from trainport_service import dashboard
from trainport_service.access.gate import Gate
from trainport_service.access.keyring import Keyring
from trainport_service.access.rules import DOCS_ASSETS
from trainport_service.routes import (
    artifacts,
    cluster,
    datasets,
    endpoints,
    files,
    groups,
    jobs,
    links,
    openai,
    operations,
    predict,
    progress,
    protocol,
    recommend,
    reports,
    script_files,
    submit,
    sync,
    webhooks,
    worker_calls,
)
from trainport_service.routes.common import refusals
from trainport_service.runtime import Runtime
from trainport_service.serving.keeper import keep_models
from trainport_service.web import openapi, problems
from trainport_service.web.metrics import Metrics
from trainport_service.web.request_log import RequestLog
from trainport_service.webhooks.sender import deliver_webhooks
from trainport_service.worker_calls import checks, estimates

_ROUTES = (
    submit,
    jobs,
    progress,
    artifacts,
    reports,
    predict,
    endpoints,
    recommend,
    groups,
    datasets,
    files,
    operations,
    cluster,
    sync,
    protocol,
    script_files,
    worker_calls,
    links,
    webhooks,
    openai,
    dashboard,
)


def create_app(runtime: Runtime, keyring: Keyring) -> FastAPI:
    app = FastAPIOffline(
        title="Trainport",
        version=__version__,
        description=openapi.INTRODUCTION,
        openapi_tags=openapi.TAGS,
        redoc_url=None,
        redirect_slashes=False,
        static_url=DOCS_ASSETS,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        generate_unique_id_function=lambda route: route.name,
        responses=refusals({"4XX": "The request was refused. `detail` says what to do."}),
        lifespan=lambda _: runtime.running(),
    )
    app.state.runtime = runtime
    runtime.keep_running(keyring.keep_fresh)
    runtime.keep_running(deliver_webhooks)
    runtime.keep_running(keep_models)
    runtime.keep_running(checks.check_waiting_jobs)
    runtime.keep_running(estimates.estimate_waiting_jobs)
    app.add_middleware(Gate, runtime, keyring, app.routes)
    problems.install(app)
    openapi.complete_schemas(app)
    for routes in _ROUTES:
        app.include_router(routes.router)
    _log_requests(app)
    return app


def _log_requests(app: FastAPI) -> None:
    metrics = app.state.metrics = Metrics()
    build = app.build_middleware_stack
    # Around the whole stack: `add_middleware` would not see the reply to a fault in the service.
    app.build_middleware_stack = lambda: RequestLog(build(), metrics)  # type: ignore[method-assign]
