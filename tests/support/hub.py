"""Tiny pretrained models, made in a worker's offline copy of the Hub."""

import torch
import transformers

COMMIT = "0" * 40
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "the", "film"]
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def repository(cluster, name, commit=COMMIT):
    """The folder of `tests/NAME`, whose main branch is now at `commit`."""
    folder = cluster.workers[0].env["HF_HUB_CACHE"] / f"models--tests--{name}"
    (folder / "refs").mkdir(parents=True, exist_ok=True)
    (folder / "refs" / "main").write_text(commit)
    return folder / "snapshots" / commit


def write_bert(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, **SMALL)
    model = transformers.BertModel(config)
    model.save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained(folder)
    return model


def write_vit(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=7, **SMALL)
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"height": 16, "width": 16}}')
    return model
