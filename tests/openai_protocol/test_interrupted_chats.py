"""Callers who hang up and workers that fail, with a scripted worker."""

from contextlib import ExitStack

import openai
import pytest

from tests.access.conftest import shared_team, team  # noqa: F401
from tests.openai_protocol.clients import connect, refusal
from tests.service.conftest import meanwhile  # noqa: F401
from tests.service.test_language_calls import ASK, METADATA
from tests.support.cluster import wait_until
from tests.support.proxy import FlakyProxy
from trainport.link import Began, Output
from trainport_service.data.limiter import MAX_UNDER_WAY


class Scene:
    def __init__(self, service, client, proxy, later):
        self.worker = service.fake(extras=["huggingface", "llm"])
        self.job_id = service.trained(self.worker, METADATA)
        self.link, self.client, self.proxy, self._later = self.worker.link(), client, proxy, later

    def ask(self, **options):
        return self.client.chat.completions.create(model=self.job_id, messages=[ASK], **options)

    def begin(self, *replies, **options):
        """The caller's future, and the worker's order."""
        reply, order = self._later(self.ask, **options), self.link.take()
        self.link.send(*(each.model_copy(update={"id": order.id}) for each in replies))
        return reply, order


BEGUN = (Began(id=0), Output(id=0, text="Hel"))


@pytest.fixture
def scene(team, meanwhile):  # noqa: F811
    port = int(team.url.rpartition(":")[2])
    with FlakyProxy(port) as proxy, connect(proxy.url, team.new_key("ann")) as client:
        yield Scene(team, client, proxy, meanwhile)


def test_to_close_a_stream_stops_the_generation(scene):
    reply, order = scene.begin(*BEGUN, stream=True)
    with reply.result() as stream:
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "Hel"]
        assert order.id not in scene.link.ended
    wait_until(lambda: order.id in scene.link.ended, "the order to stop")


@pytest.mark.parametrize("replies", [(), BEGUN], ids=["before it begins", "as it writes"])
def test_to_hang_up_on_a_whole_answer_stops_it_too(scene, replies):
    reply, order = scene.begin(*replies)
    scene.proxy.cut()
    assert isinstance(reply.exception(), openai.APIConnectionError)
    wait_until(lambda: order.id in scene.link.ended, "the order to stop")


def test_a_workers_failure_is_an_error_and_never_a_short_answer(scene):
    reply, order = scene.begin(*BEGUN)
    scene.link.fail(order, "training_error")
    with refusal(openai.InternalServerError, "errand_failed", words="Scripted."):
        reply.result()
    reply, order = scene.begin(*BEGUN, stream=True)
    stream = reply.result()
    scene.link.fail(order, "training_error")
    with pytest.raises(openai.APIError, match="Scripted"):
        list(stream)


def test_streams_past_the_limit_are_told_when_to_try_again(scene):
    with ExitStack() as stack:
        for _ in range(MAX_UNDER_WAY):
            stack.enter_context(scene.begin(*BEGUN, stream=True)[0].result())
        with pytest.raises(openai.RateLimitError) as caught:
            scene.ask(stream=True)
    assert caught.value.response.headers["retry-after"] == "1"
