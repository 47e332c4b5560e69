"""How the client and the worker connect to a service: proxies and certificates."""

import os
from typing import Any

import httpx

from trainport.addresses import is_this_machine
from trainport.errors import TrainportError


def transport_options(url: httpx.URL) -> dict[str, Any]:
    """For an httpx client. A call to this machine goes through no proxy."""
    try:
        # Loading the certificates takes longer than most calls, and plain HTTP has no use for them.
        context = httpx.create_ssl_context(verify=url.scheme == "https")
    except OSError as error:
        path = os.environ.get("SSL_CERT_FILE")
        detail = f"SSL_CERT_FILE, {path!r}, cannot be read ({error}). Name a file in PEM format."
        raise TrainportError("invalid_path", detail) from None
    return {"verify": context, "trust_env": not is_this_machine(url.host)}


def certificate_advice(failure: str) -> str:
    """A sentence to add, if a connection failed over the service's certificate."""
    if "CERTIFICATE_VERIFY_FAILED" not in failure:
        return ""
    return "For a private certificate authority, set SSL_CERT_FILE to the file of its certificate."
