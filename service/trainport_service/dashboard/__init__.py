"""Serves the dashboard: the files of `static/`, as they are. They call only the public API."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from trainport_service.access.rules import DASHBOARD_ASSET

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent / "static"
# Not `mimetypes`, which goes by the machine's tables; a browser runs no module of a wrong type.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # A report carries its pictures.
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as HTML, so users' text stays text.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class _Asset:
    content: bytes
    media_type: str
    etag: str


@router.api_route("/", methods=["GET", "HEAD"])
async def get_dashboard(request: Request) -> Response:
    return _reply(request, "index.html")


@router.api_route(DASHBOARD_ASSET, methods=["GET", "HEAD"])
async def get_dashboard_asset(request: Request, name: str) -> Response:
    return _reply(request, name)


def _reply(request: Request, name: str) -> Response:
    asset = _assets().get(name)
    if asset is None:
        raise HTTPException(404)
    headers = _HEADERS | {"ETag": asset.etag}
    if asset.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(asset.content, headers=headers, media_type=asset.media_type)


@cache
def _assets() -> dict[str, _Asset]:
    """All are read at once, so an upgrade under a running service cannot mix two versions."""
    assets = {}
    for path in _FOLDER.rglob("*"):
        if media_type := _MEDIA_TYPES.get(path.suffix):
            content = path.read_bytes()
            etag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
            assets[path.relative_to(_FOLDER).as_posix()] = _Asset(content, media_type, etag)
    return assets
