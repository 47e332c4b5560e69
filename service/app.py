"""Puts the application together."""

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from service import openapi, problems
from service.access.local import LocalOnly
from service.routes import (
    artifacts,
    cluster,
    datasets,
    errands,
    files,
    jobs,
    predict,
    progress,
    protocol,
    submit,
    sync,
)
from service.routes.common import refusals
from service.runtime import Runtime
from trainport.settings import ServiceSettings
from trainport.version import __version__

_ROUTES = (
    submit,
    jobs,
    progress,
    artifacts,
    predict,
    datasets,
    files,
    cluster,
    sync,
    protocol,
    errands,
)


def create_app(runtime: Runtime, settings: ServiceSettings) -> FastAPI:
    app = FastAPIOffline(
        title="Trainport",
        version=__version__,
        description=openapi.INTRODUCTION,
        openapi_tags=openapi.TAGS,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
        generate_unique_id_function=lambda route: route.name,
        responses=refusals({"4XX": "The request was refused. `detail` says what to do."}),
        lifespan=lambda _: runtime.running(),
    )
    app.state.runtime, app.state.settings = runtime, settings
    app.add_middleware(LocalOnly)
    problems.install(app)
    openapi.complete_schemas(app)
    for routes in _ROUTES:
        app.include_router(routes.router)
    return app
