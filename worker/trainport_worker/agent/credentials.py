"""Tells the operator's credentials from the rest of the worker's environment."""

import re
from collections.abc import Mapping

# It names no secret, and without it a stored login would be sent against the operator's wish.
_SETTINGS = frozenset({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})
_SECRET_NAME = re.compile(
    r"(^|_)(KEYS?|APIKEY|TOKEN|AUTH|PASS|JWT|COOKIE|DSN)(_|$)|SECRET|PASSW|CREDENTIAL", re.I
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def split_environment(environment: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The harmless variables, and the credentials. The worker's own settings are in neither."""
    harmless: dict[str, str] = {}
    credentials: dict[str, str] = {}
    for name, value in environment.items():
        if not name.startswith("TRAINPORT_"):
            is_secret = _SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value)
            (credentials if is_secret and name not in _SETTINGS else harmless)[name] = value
    return harmless, credentials
