"""Train a classifier with `trainport.Client`, train it further, and save its weights here."""

import sys

from trainport import Client

spec = {
    "model": {"name": "mlp", "hidden": [64]},
    "dataset": {"name": "synthetic", "samples": 2000, "classes": 3, "validation": 0.2},
    "epochs": 3,
    "parallel": "ddp",
}

with Client() as client:
    job = client.submit(spec)
    for event in client.stream(job.id):
        if event.type == "epoch":
            epoch = event.data
            print(f"Epoch {epoch.epoch}, accuracy {epoch.metrics['val_accuracy']:.3f}")

    # Two epochs more, from the last checkpoint and on one device.
    client.resume(job.id, epochs=5, parallel="single")
    job = client.wait(job.id)
    if job.status != "succeeded":
        sys.exit(f"{job.id} {job.status}: {job.error or job.status_reason}")

    print(f"Trained {len(client.metrics(job.id))} epochs.")
    print("Saved", client.download(job.id, "model.safetensors"))
