"""HTTP to the service: what is tried again, for how long, and how a failure is put."""

import logging
import random
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, SecretStr, ValidationError

from trainport.errors import ServiceUnreachable, TrainportError
from trainport.keys import KEY_CHARACTERS
from trainport.resources import Problem
from trainport.transport import certificate_advice, transport_options
from trainport.version import __version__

CONNECT_SECONDS = 5
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 2.0
UNMENTIONED_OUTAGE_SECONDS = 0.5
PASSING_STATUSES = frozenset({502, 503, 504})
# The service's own answers under those statuses, which another try would only repeat.
LASTING_CODES = frozenset({"no_worker", "no_device", "errand_failed", "errand_timeout"})

Result = TypeVar("Result")
Model = TypeVar("Model", bound=BaseModel)

log = logging.getLogger("trainport.client")


class Interruption(Exception):
    """A failure that may pass. `error` is what the caller gets if it does not."""

    def __init__(self, error: TrainportError) -> None:
        self.error = error


class Outage:
    """Paces the tries while the service is away, and gives up after `seconds` in a row."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._began: float | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._mentioned = False

    def endure(self, interruption: Interruption) -> None:
        now = time.monotonic()
        self._began = self._began or now
        lasted = now - self._began
        if lasted >= self._seconds:
            raise interruption.error from interruption.__cause__
        if lasted > UNMENTIONED_OUTAGE_SECONDS and not self._mentioned:
            log.warning("The service is away. Trying again for up to %g s.", self._seconds)
            self._mentioned = True
        time.sleep(min(self._pause * random.uniform(0.5, 1), self._seconds - lasted))
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def end(self) -> None:
        if self._mentioned:
            log.info("The service is back.")
        self._began, self._pause, self._mentioned = None, FIRST_PAUSE_SECONDS, False


def persist(attempt: Callable[[], Result], seconds: float) -> Result:
    """Call `attempt`, which must be safe to repeat, until it is not interrupted."""
    outage = Outage(seconds)
    while True:
        try:
            result = attempt()
        except Interruption as interruption:
            outage.endure(interruption)
        else:
            outage.end()
            return result


class _Bearer(httpx.Auth):
    def __init__(self, key: str) -> None:
        self._key = SecretStr(key.strip())
        if not KEY_CHARACTERS.fullmatch(self._key.get_secret_value()):
            raise TrainportError(
                "invalid_api_key",
                "The API key is blank, or holds a space or a character that no key has. "
                "Give it as `trainport keys create` printed it.",
            )

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._key.get_secret_value()}"
        yield request


class Connection:
    """Single requests. Each gives a good reply, an `Interruption` or a `TrainportError`."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        base = _parse_url(url)
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._timeout = timeout
        self._ever_connected = False
        self._http = httpx.Client(
            base_url=base,
            auth=_Bearer(api_key) if api_key else None,
            headers={"User-Agent": f"trainport/{__version__}"},
            **transport_options(base),
        )

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, Any] | None = None,
        held_seconds: float = 0,
        **options: Any,
    ) -> Iterator[httpx.Response]:
        """A reply whose body is yet to be read. The service may be silent for `held_seconds`."""
        query = {key: value for key, value in (params or {}).items() if value is not None}
        timeout = httpx.Timeout(
            self._timeout + held_seconds, connect=min(CONNECT_SECONDS, self._timeout)
        )
        try:
            with self._http.stream(method, path, params=query, timeout=timeout, **options) as reply:
                self._ever_connected = True
                if not reply.is_success:
                    error = self._refusal(reply)
                    may_pass = error.status in PASSING_STATUSES and error.code not in LASTING_CODES
                    raise Interruption(error) if may_pass else error
                yield reply
        except httpx.RequestError as cause:
            raise self._failure(cause) from cause

    def read(self, method: str, path: str, model: type[Model], **options: Any) -> Model:
        with self.open(method, path, **options) as reply:
            return self.parse(model, reply.read())

    def parse(self, model: type[Model], content: bytes) -> Model:
        try:
            return model.model_validate_json(content)
        except ValidationError as cause:
            raise self._strange_reply("a reply that this client cannot read") from cause

    def _failure(self, cause: httpx.RequestError) -> Exception:
        why = str(cause).rstrip(".") or type(cause).__name__
        self._ever_connected |= not isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
        if not self._ever_connected:  # Likely a wrong address, which no waiting fixes.
            advice = certificate_advice(why) or (
                "Start one with `trainport up`, or give its address with --url or TRAINPORT_URL."
            )
            detail = f"No service answers at {self.url} ({why}). {advice}"
            return ServiceUnreachable("unreachable", detail)
        detail = (
            f"The service at {self.url} stopped answering ({why}). Check that it runs. "
            "It keeps its jobs, and may have acted on this request."
        )
        return Interruption(ServiceUnreachable("unreachable", detail))

    def _refusal(self, reply: httpx.Response) -> TrainportError:
        status = reply.status_code
        try:
            problem = Problem.model_validate_json(reply.read())
        except ValidationError:
            what = f"HTTP {status} {reply.reason_phrase}".strip()
            if status in PASSING_STATUSES:
                detail = f"A proxy at {self.url} answers {what}. Check the service behind it."
                return ServiceUnreachable("unreachable", detail, status=status)
            if reply.has_redirect_location:
                what += f", to {reply.headers['Location']}"
            return self._strange_reply(what, status)
        return TrainportError(problem.code, problem.detail, problem.errors, status)

    def _strange_reply(self, what: str, status: int | None = None) -> TrainportError:
        return TrainportError(
            "unexpected_reply",
            f"{self.url} gave {what}. Check that this is the address of a Trainport service.",
            status=status,
        )


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
        parsed.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL()
    if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 2**16:
        return parsed
    raise TrainportError(
        "invalid_url", f"{url!r} is not a service's address. Write it as http://HOST:PORT."
    )
