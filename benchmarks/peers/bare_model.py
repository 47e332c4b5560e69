"""The least that FastAPI needs around a trained model: one process, one route, and no checks.

python -m benchmarks.peers.bare_model DEVICE predict FOLDER
python -m benchmarks.peers.bare_model DEVICE generate FOLDER_OF_THE_ADAPTER FOLDER_OF_THE_BASE
"""

import socket
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from safetensors.torch import load_file

from tests.support.in_process import build_model
from trainport.metadata import ModelMetadata, NumberFeature, TableInputs


def predict(app: FastAPI, device: str, folder: str) -> None:
    """For a regression on columns of numbers."""
    metadata = ModelMetadata.model_validate_json(Path(folder, "model.json").read_bytes())
    assert isinstance(metadata.inputs, TableInputs)
    features = [each for each in metadata.inputs.features if isinstance(each, NumberFeature)]
    model = build_model(metadata)
    model.load_state_dict(load_file(Path(folder, "model.safetensors")))
    model.to(device).eval()

    def inputs_of(value: float, feature: NumberFeature) -> list[float]:
        scaled, edges = (value - feature.center) / feature.scale, np.array(feature.edges)
        return [scaled, *((scaled - edges[:-1]) / np.diff(edges)).clip(0, 1)]

    @app.post("/predict")
    async def answer(body: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
        rows = [[x for f in features for x in inputs_of(row[f.name], f)] for row in body["inputs"]]
        with torch.no_grad():
            outputs = model(torch.tensor(rows, dtype=torch.float32, device=device))
        values = outputs.flatten() * metadata.target.std + metadata.target.mean
        return {"data": [{"prediction": value} for value in values.tolist()]}


def generate(app: FastAPI, device: str, adapter: str, base: str) -> None:
    """It times `generate` alone."""
    import peft
    import transformers

    has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    plain = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    model = peft.PeftModel.from_pretrained(plain, adapter).to(device).eval()

    @app.post("/generate")
    async def answer(body: dict[str, Any]) -> dict[str, float]:
        prompt = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        began = time.perf_counter()
        ids = model.generate(**prompt, max_new_tokens=body["max_tokens"], do_sample=False).tolist()
        tokens = len(ids[0]) - prompt["input_ids"].shape[1]
        return {"seconds": time.perf_counter() - began, "tokens": tokens}


def main(device: str, route: str, *folders: str) -> None:
    app = FastAPI()
    {"predict": predict, "generate": generate}[route](app, device, *folders)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=600)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
