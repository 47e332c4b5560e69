"""Ids for the paths of OpenAI's protocol, for the tests that walk every route."""

import json

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
JOBS = "/openai/v1/fine_tuning/jobs"


def queued_through_openai(http, **spec):
    rows = 2 * (json.dumps({"messages": CHAT}) + "\n")
    form = {"files": {"file": rows.encode()}, "data": {"purpose": "fine-tune"}}
    file_id = http.post("/openai/v1/files", **form).json()["id"]
    asked = {"model": "tests/llama", "training_file": file_id, "trainport": spec}
    return {"file_id": file_id, "job_id": http.post(JOBS, json=asked).json()["id"]}


def tuned_through_openai(service, http):
    worker = service.fake("tuner", extras=["huggingface", "llm"])
    ids = queued_through_openai(http, parallel={"workers": ["tuner"]})
    worker.exit(worker.take())
    worker.call_sync(leaving=True, running=[])
    return ids | {"model": http.get(f"{JOBS}/{ids['job_id']}").json()["fine_tuned_model"]}
