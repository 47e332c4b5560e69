"""From a file of chats to an answer: `python examples/fine_tune.py [CHATS.jsonl [REPOSITORY]]`.

With no file it makes one, in which a waiter learns to call orders to the kitchen.
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

from trainport import Client


def write_orders(path: Path) -> Path:
    dishes, counts = ["soup", "salad", "curry", "pizza", "tea"], ["one", "two", "three", "four"]
    with path.open("w") as file:
        for table, dish, count in itertools.product(range(1, 7), dishes, counts):
            messages = [
                {"role": "user", "content": f"We are at table {table} and want {count} {dish}."},
                {"role": "assistant", "content": f"Kitchen! {dish} times {count}, table {table}!"},
            ]
            print(json.dumps({"messages": messages}), file=file)
    return path


with Client() as client, tempfile.TemporaryDirectory() as folder:
    chats = Path(sys.argv[1]) if sys.argv[1:] else write_orders(Path(folder, "orders.jsonl"))
    repo = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    dataset = client.upload_dataset(chats)
    job = client.submit(
        {"model": {"name": "huggingface", "repo": repo, "lora": True}, "dataset": dataset.id}
    )
    for event in client.stream(job.id):
        if event.type == "progress" and event.data.loss is not None:
            print(f"Step {event.data.step} of {event.data.steps}, loss {event.data.loss:.3f}")
    job = client.wait(job.id)
    if job.status != "succeeded":
        sys.exit(f"{job.id} {job.status}: {job.error or job.status_reason}")

    # A chat's last answer is left out of the prompt, so a row of the file can be sent as it is.
    row = json.loads(chats.read_text().splitlines()[-1])
    (answer,) = client.predict(job.id, [row], max_tokens=60)
    print(f"Asked: {row['messages'][-2]['content']}\nAnswer: {answer.prediction}")
