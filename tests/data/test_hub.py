"""The way to the Hub, against a stand-in on loopback, and what is made of odd repositories."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.hub import COMMIT, SMALL, write_bert
from tests.support.in_process import build_model, request_for
from trainport.defaults import resolve
from trainport.metadata import ModelMetadata, TokenInputs
from trainport.spec import JobSpec, ModelSpec
from trainport_worker.models import initial_model
from trainport_worker.runtime import hub
from trainport_worker.runtime.context import Context
from trainport_worker.runtime.errors import JobFailure
from trainport_worker.runtime.hardware import Hardware

MODEL = ModelSpec(name="huggingface", repo="tests/bert", revision="main")
FILES = ["config.json", "model.safetensors", "consolidated.safetensors", "onnx/config.json", "a.py"]


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """What the Hub does with its next calls: a status, or `hang`. After those it has the model."""
    script, ended = [], threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            if (status := script.pop(0) if script else 200) == "hang":
                ended.wait()
                return
            listing = [{"type": "file", "path": name, "size": 2, "oid": "1" * 40} for name in FILES]
            about = {
                "id": "tests/bert",
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in FILES],
            }
            reply = listing if "/tree/" in self.path else about if "/api/" in self.path else {}
            body = json.dumps(reply).encode()
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": "1" * 40, "X-Repo-Commit": COMMIT}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = {
            "ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DOWNLOAD_TIMEOUT": 1,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = (
            settings["ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
        )
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "_RETRY_SECONDS", (0, 0, 0))
        yield script
        ended.set()
        server.shutdown()
        huggingface_hub.close_session()


def test_a_hub_that_fails_or_hangs_for_a_while_is_tried_again(answers):
    answers += [503, "hang", 429]
    folder = hub.locate(MODEL, None, weights=True)
    assert (hub.commit_of(folder), hub.read_config(folder)) == (COMMIT, {})


def test_only_the_settings_and_one_copy_of_the_weights_are_fetched(answers):
    for weights, wanted in ((False, FILES[:1]), (True, FILES[:2])):
        folder = hub.locate(MODEL, None, weights=weights)
        assert sorted(path.name for path in folder.iterdir()) == wanted


def test_a_refusal_is_final_and_names_the_token(answers):
    answers += [401, 200]
    with pytest.raises(JobFailure, match="HF_TOKEN"):
        hub.locate(MODEL, None, weights=True)
    assert answers == [200]


def metadata_for(config=None, pad_id=0):
    inputs = TokenInputs(column="text", tokenizer={}, pad_id=pad_id)
    facts = {"task": "classification", "outputs": 2, "classes": [0, 1], "config": config}
    return ModelMetadata(model=MODEL, inputs=inputs, **facts)


def warnings_from(root, change_weights=dict, **settings):
    folder = root / "tests" / "bert"
    write_bert(folder)
    save_file(change_weights(load_file(folder / "model.safetensors")), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    spec, found = resolve(JobSpec(dataset="mnist", model=MODEL), drawn_seed=1), []
    request = request_for(spec, root, data_root=root)
    initial_model(metadata_for(), Context(request, Hardware(), lambda _, text: found.append(text)))
    return found


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_a_quantised_classifier_starts_with_the_head_and_the_adapter_of_a_plain_one(
    tmp_path, quantize
):
    write_bert(tmp_path / "tests" / "bert")

    def first_weights(**options):
        model = MODEL.model_dump() | {"lora": True} | options
        spec = resolve(JobSpec(dataset="mnist", model=model), drawn_seed=1)
        metadata = metadata_for().model_copy(update={"model": spec.model})
        context = Context(request_for(spec, tmp_path, data_root=tmp_path), Hardware(), print)
        return initial_model(metadata, context).saved_state()

    torch.testing.assert_close(first_weights(quantize=quantize), first_weights(), rtol=0, atol=0)


def test_a_new_head_needs_no_word(tmp_path):
    assert warnings_from(tmp_path) == []


@pytest.mark.parametrize("key", ["quantization_config", "text_config"])
def test_quantised_weights_are_refused(tmp_path, key):
    method = {"quant_method": "gptq"}
    settings = {key: method if key == "quantization_config" else {"quantization_config": method}}
    with pytest.raises(JobFailure, match=r"quantised \(gptq\)"):
        warnings_from(tmp_path, **settings)


def test_missing_and_unused_weights_are_named(tmp_path):
    def rename(weights):
        return {name.replace("query.weight", "query.qweight"): t for name, t in weights.items()}

    (message,) = warnings_from(tmp_path, rename)
    assert "lacks 'bert.encoder.layer.0.attention.self.query.weight'" in message
    assert "query.qweight', which this model does not use" in message


def test_weights_of_another_size_are_refused(tmp_path):
    with pytest.raises(JobFailure, match=r"do not fit its config\.json"):
        warnings_from(tmp_path, hidden_size=32)


def test_padding_is_skipped_by_a_model_that_keeps_its_pad_id_in_text_config():
    text = SMALL | {"vocab_size": 9, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
    config = transformers.Gemma3Config(text_config=text, vision_config=SMALL).to_dict()
    model = build_model(metadata_for(config, pad_id=5)).eval()
    alone = model(torch.tensor([[3, 4]]), torch.tensor([[1, 1]]))
    padded = model(torch.tensor([[3, 4, 5, 5]]), torch.tensor([[1, 1, 0, 0]]))
    torch.testing.assert_close(padded, alone)
