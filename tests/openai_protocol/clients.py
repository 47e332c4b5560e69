"""The real `openai` package, held to its own types, and never pointed at anything but loopback."""

from contextlib import contextmanager

import openai
import pytest
from openai.types import ErrorObject

from tests.support.cluster import wait_until
from tests.support.language import as_lines

# The package marks fine-tuning so, as OpenAI no longer offers it.
DEPRECATED = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
ENDED = ("succeeded", "failed", "cancelled")


def connect(url, key="unused", max_retries=0):
    assert url.startswith("http://127.0.0.1:")
    return openai.OpenAI(
        base_url=f"{url}/openai/v1",
        api_key=key,
        max_retries=max_retries,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


def send(client, rows, name="rows.jsonl"):
    return client.files.create(file=(name, as_lines(rows)), purpose="fine-tune")


def ended(client, job):
    def look():
        now = client.fine_tuning.jobs.retrieve(job.id)
        return now.status in ENDED and now

    return wait_until(look, f"the end of {job.id}", timeout=150)


@contextmanager
def refusal(kind, code, param=None, words=""):
    with pytest.raises(openai.APIStatusError) as caught:
        yield
    error = caught.value
    assert (type(error), error.code, error.param) == (kind, code, param), error.message
    assert ErrorObject.model_validate(error.body).message.count(words), error.message
    assert error.request_id


def bad(param, words=""):
    return refusal(openai.BadRequestError, "invalid_request", param, words)
