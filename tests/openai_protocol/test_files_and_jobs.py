"""What needs no training: a service with keys, and no worker."""

import json
from contextlib import ExitStack

import openai
import pytest

from tests.access.conftest import Team
from tests.openai_protocol.clients import DEPRECATED, bad, connect, refusal, send
from tests.service.test_datasets import unfinished_upload
from tests.support.cluster import wait_until
from tests.support.language import as_lines, assistant, orders, user
from tests.support.proxy import FlakyProxy
from trainport_service.data.limiter import MAX_UNDER_WAY
from trainport_service.ingest.limits import MAX_BYTES

pytestmark = DEPRECATED

REPO = "tests/llama"
# No reader would write this again as it is.
AS_SENT = b"\xef\xbb\xbf" + as_lines(orders(20)).replace(b"\n", b" \r\n")
PAIRS = [
    {
        "input": {"messages": [user(f"table {number}")]},
        "preferred_output": [assistant("soup")],
        "non_preferred_output": [assistant("none")],
    }
    for number in range(8)
]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Team(tmp_path_factory.mktemp("openai")) as running:
        yield running
        assert "Traceback" not in running.service.output()


@pytest.fixture(scope="module")
def ann(team):
    with connect(team.url, team.new_key("ann", max_devices=2)) as client:
        yield client


@pytest.fixture(scope="module")
def chats(ann):
    return ann.files.create(file=("chats.jsonl", AS_SENT), purpose="fine-tune")


@pytest.fixture(scope="module")
def pairs(ann):
    return send(ann, PAIRS)


@pytest.fixture
def create(ann, chats):
    def create_job(client=ann, **parameters):
        usual = {"model": REPO, "training_file": chats.id}
        return client.fine_tuning.jobs.create(**usual | parameters)

    return create_job


def test_a_file_is_given_back_as_it_was_sent_and_listed_in_pages(team, ann, chats, pairs):
    assert (chats.filename, chats.bytes, chats.status) == ("chats.jsonl", len(AS_SENT), "processed")
    assert ann.files.retrieve(chats.id) == ann.files.wait_for_processing(chats.id) == chats
    assert ann.files.content(chats.id).content == AS_SENT
    bundle = team.upload(b"secret = 1", to="/v1/files").json()["id"]
    assert list(ann.files.list(limit=1)) == [pairs, chats]
    assert list(ann.files.list(limit=1, order="asc", purpose="fine-tune")) == [chats, pairs]
    assert list(ann.files.list(purpose="batch")) == []
    for read in (ann.files.retrieve, ann.files.content, ann.files.delete):
        with refusal(openai.NotFoundError, "not_found"):
            read(bundle)


def test_a_refused_or_deleted_file_leaves_nothing(team, ann, create):
    def kept():
        return set(team.files()), team.get("/v1/datasets"), team.get("/v1/files")

    before = kept()
    with bad("file", "line 2"):
        send(ann, [*orders(1), {"messages": [{"role": "waiter", "content": "Hi"}]}])
    with bad("purpose", "fine-tune"):
        ann.files.create(file=AS_SENT, purpose="batch")
    expiry = {"anchor": "created_at", "seconds": 3600}
    with bad("expires_after[anchor]"):
        ann.files.create(file=AS_SENT, purpose="fine-tune", expires_after=expiry)

    file = send(ann, orders(3))
    job = create(training_file=file.id)
    with pytest.raises(openai.ConflictError, match=job.id) as caught:
        ann.with_options(max_retries=2).files.delete(file.id)
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"
    ann.fine_tuning.jobs.cancel(job.id)
    assert ann.files.delete(file.id).deleted
    wait_until(lambda: kept() == before, "the files to go")
    with refusal(openai.ConflictError, "input_deleted"):
        ann.fine_tuning.jobs.resume(job.id)


def test_auto_is_trainports_default_with_lora_on_every_row(team, create):
    auto = dict.fromkeys(["n_epochs", "batch_size", "learning_rate_multiplier"], "auto")
    job = create(hyperparameters=auto, integrations=[], validation_file=None)
    spec = team.job(job.id)["spec"]
    assert (job.status, job.fine_tuned_model, job.result_files) == ("validating_files", None, [])
    decided = {"n_epochs": 2, "batch_size": 8, "learning_rate_multiplier": 1}
    assert job.method.supervised.hyperparameters.to_dict() == decided
    assert job.hyperparameters.to_dict() == decided
    assert (spec["model"]["lora"]["rank"], spec["dataset"]["validation"]) == (16, 0)
    assert (job.seed, job.organization_id) == (spec["seed"], "ann")


def test_parameters_and_the_extra_object_become_one_spec(team, create, pairs):
    settings = {"n_epochs": 3, "batch_size": 4, "learning_rate_multiplier": 2, "beta": 0.5}
    extra = {"model": {"lora": False}, "dataset": {"max_length": 99}, "loss": "dpo", "tags": ["a"]}
    job = create(
        training_file=pairs.id,
        validation_file=pairs.id,
        method={"type": "dpo", "dpo": {"hyperparameters": settings}},
        seed=7,
        suffix="polite",
        extra_body={"trainport": extra},
    )
    assert job.method.dpo.hyperparameters.to_dict() == settings
    spec = team.job(job.id)["spec"]
    wanted = {"task": "preference", "epochs": 3, "batch_size": 4, "seed": 7, "name": "polite"}
    assert spec.items() >= (wanted | {"tags": ["a"]}).items()
    assert (spec["optimizer"]["lr"], spec["loss"]["beta"]) == (2 * 5e-6, 0.5)
    assert not spec["model"].get("lora")
    assert (spec["dataset"]["validation"], spec["dataset"]["max_length"]) == (
        spec["dataset"]["id"],
        99,
    )


SUPERVISED = {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2}}}


@pytest.mark.parametrize(
    ("parameters", "param", "words"),
    [
        ({"model": "gpt-4o-mini"}, "model", "Hugging Face Hub"),
        ({"model": "ft:llama:ann::0"}, "model", "no model"),
        ({"training_file": "file-abc"}, "training_file", "no file"),
        ({"validation_file": "ds_" + "0" * 20}, "validation_file", "no such dataset"),
        ({"method": {"type": "dpo"}}, "training_file", "preferred_output"),
        ({"method": {"type": "reinforcement"}}, "method.type", "'dpo'"),
        ({"method": {"type": "supervised", "dpo": {}}}, "method.dpo", "Remove"),
        ({"method": SUPERVISED, "hyperparameters": {"n_epochs": 1}}, "hyperparameters", "only"),
        ({"hyperparameters": {"beta": 0.1}}, "hyperparameters.beta", "no such field"),
        ({"hyperparameters": {"n_epochs": 0}}, "hyperparameters.n_epochs", "'auto'"),
        ({"integrations": [{"type": "wandb"}]}, "integrations", "cannot honour"),
        ({"suffix": "x" * 65}, "suffix", "64"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata", "16"),
        ({"extra_body": {"sufix": "a"}}, "sufix", "'suffix'"),
        ({"seed": 1, "extra_body": {"trainport": {"seed": 2}}}, "trainport.seed", "only there"),
        ({"extra_body": {"trainport": {"epoch": 2}}}, "trainport.epoch", "'epochs'"),
        ({"extra_body": {"trainport": {"model": 2}}}, "trainport.model", "object"),
        (
            {"extra_body": {"trainport": {"parallel": {"devices": 3}}}},
            "trainport.parallel.devices",
            "--max-devices",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(create, parameters, param, words):
    with bad(param, words):
        create(**parameters)


def test_jobs_are_listed_in_pages_and_by_metadata(ann, create):
    jobs = ann.fine_tuning.jobs
    made = [create(metadata={"list": "a&b", "n": str(number % 2)}).id for number in range(3)]
    plain = create().id
    assert [job.id for job in jobs.list(limit=2)][:4] == [plain, *made[::-1]]
    assert [job.id for job in jobs.list(limit=1, metadata={"list": "a&b", "n": "0"})] == made[::-2]
    without = [job.id for job in jobs.list(extra_query={"metadata": "null"})]
    assert plain in without
    assert not set(made) & set(without)
    with bad("status"):
        jobs.list(extra_query={"status": "queued"})


def test_a_job_pauses_resumes_and_is_cancelled_by_its_owner_alone(team, ann, create, chats):
    jobs, job_id = ann.fine_tuning.jobs, create().id
    with connect(team.url, team.new_key("bob")) as bob:
        assert bob.fine_tuning.jobs.retrieve(job_id).id == job_id
        with refusal(openai.PermissionDeniedError, "not_owner"):
            bob.fine_tuning.jobs.cancel(job_id)
        assert bob.files.retrieve(chats.id) == chats
        with refusal(openai.PermissionDeniedError, "not_owner"):
            bob.files.content(chats.id)
    paused = jobs.pause(job_id)
    assert (paused.status, paused.trainport["status"]) == ("queued", "paused")
    assert jobs.resume(job_id).trainport["status"] == "queued"
    cancelled = jobs.cancel(job_id)
    assert (cancelled.status, cancelled.finished_at >= cancelled.created_at) == ("cancelled", True)
    told = [event.message.split()[3] for event in jobs.list_events(job_id, limit=3)]
    assert told == ["cancelled.", "queued.", "paused.", "queued."]
    assert list(jobs.checkpoints.list(job_id)) == []


def test_the_packages_own_retry_makes_nothing_twice(team, create):
    port = int(team.url.rpartition(":")[2])
    key = team.new_key("cleo")
    with FlakyProxy(port) as proxy, connect(proxy.url, key, max_retries=2) as cleo:
        before = len(team.get("/v1/datasets")["data"])
        proxy.lose_replies(1)
        file = send(cleo, orders(5))
        proxy.lose_replies(1)
        first = create(cleo, training_file=file.id)
        second = create(cleo, training_file=file.id)
        assert proxy.replies_lost == 2
    assert len(team.get("/v1/datasets")["data"]) == before + 1
    listed = team.get("/v1/jobs", owner="cleo")["data"]
    assert [job["id"] for job in listed] == [second.id, first.id]


def test_an_idempotency_key_is_honoured(create):
    key = {"extra_headers": {"Idempotency-Key": "once"}}
    assert create(**key).id == create(**key).id
    with refusal(openai.UnprocessableEntityError, "idempotency_key_reused", "Idempotency-Key"):
        create(metadata={"another": "body"}, **key)


def test_the_gate_and_the_limits_refuse_in_openais_shape(team, ann, create):
    with connect(team.url, "sk-other") as stranger:
        with refusal(openai.AuthenticationError, "invalid_key"):
            stranger.files.list()
        worker = stranger.with_options(api_key=team.new_key("machines", "worker"))
        with refusal(openai.PermissionDeniedError, "wrong_role"):
            worker.files.list()
    with refusal(openai.PermissionDeniedError, "code_not_allowed"):
        create(extra_body={"trainport": {"loss": {"code": "pass"}}})
    with refusal(openai.APIStatusError, "too_large", words="1 MiB"):
        create(model="x" * 2**20)
    with refusal(openai.NotFoundError, "not_found"):
        ann.embeddings.create(model=REPO, input="Hi")
    reply = team.http.post("/openai/v1/fine_tuning/jobs", content="{")
    assert json.loads(reply.text)["error"]["code"] == "invalid_json"

    with unfinished_upload(team, 2 * MAX_BYTES, "/openai/v1/files") as link:
        assert link.recv(100).startswith(b"HTTP/1.1 413")

    stored = len(team.files())
    with ExitStack() as stack:
        for _ in range(MAX_UNDER_WAY):
            stack.enter_context(unfinished_upload(team, path="/openai/v1/files"))
        wait_until(lambda: len(team.files()) == stored + MAX_UNDER_WAY, "every upload to begin")
        with pytest.raises(openai.RateLimitError) as caught:
            send(ann, orders(2))
        assert caught.value.response.headers["retry-after"] == "1"
