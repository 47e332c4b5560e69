"""Tunes and chats with the `openai` package alone.

    python examples/with_openai.py CHATS.jsonl [REPOSITORY]

Only `base_url`, the key and the model's name differ from the same program for OpenAI.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

from openai import OpenAI

# The package marks fine-tuning so, as OpenAI no longer offers it.
warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
if not sys.argv[1:]:
    sys.exit(__doc__)
chats = Path(sys.argv[1])
model = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
client = OpenAI(
    base_url=os.environ.get("TRAINPORT_URL", "http://127.0.0.1:8000") + "/openai/v1",
    api_key=os.environ.get("TRAINPORT_API_KEY", "an open service takes any"),
    _strict_response_validation=True,  # Not needed. It holds each reply to the package's types.
)

file = client.files.create(file=chats, purpose="fine-tune")
job = client.fine_tuning.jobs.create(model=model, training_file=file.id, suffix="example")
while job.status not in ("succeeded", "failed", "cancelled"):
    time.sleep(1)
    job = client.fine_tuning.jobs.retrieve(job.id)

# The package fetches page after page, newest first.
for event in reversed(list(client.fine_tuning.jobs.list_events(job.id, limit=5))):
    print(event.message)
if not job.fine_tuned_model:
    sys.exit(f"{job.id} is {job.status}.")

*messages, _ = json.loads(chats.read_text().splitlines()[-1])["messages"]
print(f"Asked: {messages[-1]['content']}\nAnswer: ", end="")
for chunk in client.chat.completions.create(
    model=job.fine_tuned_model, messages=messages, temperature=0, max_tokens=60, stream=True
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
