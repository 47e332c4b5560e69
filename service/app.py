"""Puts the application together."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from service import checks, dashboard, openapi, operations, problems
from service.access.gate import Gate
from service.access.keyring import Keyring
from service.access.rules import DOCS_ASSETS
from service.routes import (
    artifacts,
    cluster,
    datasets,
    errands,
    files,
    groups,
    jobs,
    predict,
    progress,
    protocol,
    submit,
    sync,
)
from service.routes.common import refusals
from service.runtime import Runtime
from trainport.version import __version__

_ROUTES = (
    submit,
    jobs,
    progress,
    artifacts,
    predict,
    groups,
    datasets,
    files,
    cluster,
    sync,
    protocol,
    errands,
    dashboard,
)


def create_app(runtime: Runtime, keyring: Keyring) -> FastAPI:
    app = FastAPIOffline(
        title="Trainport",
        version=__version__,
        description=openapi.INTRODUCTION,
        openapi_tags=openapi.TAGS,
        redoc_url=None,
        static_url=DOCS_ASSETS,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        generate_unique_id_function=lambda route: route.name,
        responses=refusals({"4XX": "The request was refused. `detail` says what to do."}),
        lifespan=lambda _: runtime.running(),
    )
    app.state.runtime = runtime
    runtime.keep_running(keyring.keep_fresh)
    if runtime.settings.allow_code:
        runtime.keep_running(checks.check_waiting_jobs)
    app.add_middleware(Gate, runtime, keyring, app.routes)
    problems.install(app)
    openapi.complete_schemas(app)
    for routes in _ROUTES:
        app.include_router(routes.router)
    operations.install(app, runtime)
    return app
