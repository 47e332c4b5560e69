"""TRL's SFTTrainer or DPOTrainer with LoRA on all linear layers. It prints one line of JSON.

Each run is a process of its own, so that the peak of memory is its own. `seconds` runs from loading
the model to the saved adapter, with one validation, and leaves out imports. Nothing is computed
twice to save memory, and nothing is logged or checkpointed. A GPU gets bf16 and TF32. Which layout
is fastest depends on the machine and the data, so try each:

padded        random batches, each padded to its longest row
grouped       batches of rows of similar length
padding_free  the batches of `padded`, each as one row (`sft` only)
packed        rows packed ahead of time, with about as many tokens in a step (`sft` only)
"""

import argparse
import json
import math
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, set_seed
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

LAYOUTS = {
    "sft": ["padded", "grouped", "padding_free", "packed"],
    "dpo": ["padded", "grouped"],
}
ON_GPU = torch.cuda.is_available()
# Without flash attention a packed row has a dense mask, which costs the square of its length.
SHORTEST_PACKED_ROW = 256

Row = dict[str, Any]


class GroupedDPOTrainer(DPOTrainer):
    """TRL's own `group_by_length` looks for `input_ids`, which a pair does not have."""

    def _get_train_sampler(self, train_dataset: Dataset | None = None) -> LengthGroupedSampler:
        lengths = [
            len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"]))
            for pair in train_dataset or self.train_dataset
        ]
        return LengthGroupedSampler(self.args.train_batch_size, lengths=lengths)


def read_rows(path: Path) -> list[Row]:
    """OpenAI's chats or preference pairs, in TRL's form."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [row if "messages" in row else _as_pair(row) for row in rows]


def _as_pair(row: Row) -> Row:
    return {
        "prompt": row["input"]["messages"],
        "chosen": row["preferred_output"],
        "rejected": row["non_preferred_output"],
    }


def make_trainer(options: argparse.Namespace, folder: str) -> Trainer:
    set_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=dtype, attn_implementation=options.attention
    )
    rows = read_rows(options.train)
    lora = LoraConfig(
        r=options.rank, lora_alpha=options.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    parts = {
        "model": model,
        "processing_class": tokenizer,
        "peft_config": lora,
        "train_dataset": Dataset.from_list(rows),
        "eval_dataset": Dataset.from_list(read_rows(options.validation)),
    }
    settings = {
        "output_dir": folder,
        "num_train_epochs": options.epochs,
        "per_device_train_batch_size": options.batch_size,
        "per_device_eval_batch_size": options.batch_size,
        "learning_rate": options.lr,
        "lr_scheduler_type": options.schedule,
        "warmup_steps": options.warmup_steps,
        "seed": options.seed,
        "optim": "adamw_torch_fused",
        "activation_checkpointing": False,
        "bf16": ON_GPU,
        "tf32": ON_GPU or None,
        "use_cpu": not ON_GPU,
        "dataloader_pin_memory": ON_GPU,
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,  # It waits for the device at every step.
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if ON_GPU:
        # TRL would pad to multiples of 128, for cuDNN's attention. The other kernels need not.
        torch.backends.cuda.enable_cudnn_sdp(False)
        settings["pad_to_multiple_of"] = None
    if options.method == "dpo":
        # Within one epoch the reference scores each pair once either way.
        arguments = DPOConfig(
            beta=options.beta, precompute_ref_log_probs=options.epochs > 1, **settings
        )
        trainer = GroupedDPOTrainer if options.layout == "grouped" else DPOTrainer
        return trainer(args=arguments, **parts)
    if options.layout == "grouped":
        settings["train_sampling_strategy"] = "group_by_length"
    elif options.layout == "padding_free":
        settings |= {"padding_free": True, "max_length": None}
    elif options.layout == "packed":
        lengths = [len(_tokens(tokenizer, row["messages"])) for row in rows]
        settings |= _packing(lengths, options.batch_size)
    return SFTTrainer(args=SFTConfig(assistant_only_loss=True, **settings), **parts)


def _packing(lengths: list[int], batch_size: int) -> dict[str, Any]:
    """A batch counts packed rows. With `batch_size` of them there would be far fewer steps."""
    tokens = statistics.mean(lengths) * batch_size
    rows = max(1, int(tokens // max(SHORTEST_PACKED_ROW, *lengths)))
    return {
        "packing": True,
        "max_length": max(math.ceil(tokens / rows), *lengths),
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
    }


def _tokens(tokenizer: Any, messages: list[Row], **options: Any) -> list[int]:
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@torch.no_grad()
def plain_loss(trainer: Trainer, rows: list[Row]) -> float:
    """Per token of the assistant's turns, up to the token that ends each, one turn at a time.

    TRL's own figure also counts what a template puts after that token, which is easy to predict.
    """
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    losses = []
    for messages in (row["messages"] for row in rows):
        for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(_tokens(tokenizer, messages[:turn], add_generation_prompt=True))
            ids = _tokens(tokenizer, messages[: turn + 1])
            ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1]).to(model.device)
            logits = model(input_ids=ids[None]).logits[0, start - 1 : -1]
            losses.append(F.cross_entropy(logits.float(), ids[start:], reduction="none"))
    return torch.cat(losses).mean().item()


def train(options: argparse.Namespace) -> dict[str, Any]:
    disable_progress_bars()
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(options, folder)
        trained = trainer.train()
        validated = trainer.evaluate()
        trainer.save_model()
    result = {
        "layout": options.layout,
        "seconds": time.perf_counter() - began,
        "training_seconds": trained.metrics["train_runtime"],
        "steps": trained.global_step,
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "peak_gpu_bytes": torch.cuda.max_memory_allocated() if ON_GPU else None,
        "trl_val_loss": validated["eval_loss"],
    }
    if options.method == "sft":
        return result | {"val_loss": plain_loss(trainer, read_rows(options.validation))}
    return result | {
        "val_loss": validated["eval_loss"],
        "val_reward_accuracy": validated["eval_rewards/accuracies"],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("method", choices=LAYOUTS)
    add("model", help="a repository or a folder")
    add("train", type=Path, help="JSON Lines, in OpenAI's form")
    add("validation", type=Path, help="the same")
    add("--layout", choices=LAYOUTS["sft"], default="grouped")
    add("--attention", default="sdpa", help="such as flash_attention_2, where it is installed")
    add("--rank", type=int, default=16)
    add("--alpha", type=int, default=32)
    add("--batch-size", type=int, default=8)
    add("--epochs", type=int, default=1)
    add("--lr", type=float, default=5e-4)
    add("--schedule", default="linear", help="by transformers' name")
    add("--warmup-steps", type=int, default=0)
    add("--beta", type=float, default=0.1)
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.layout not in LAYOUTS[options.method]:
        parser.error(f"TRL has no layout {options.layout} for {options.method}")
    return options


if __name__ == "__main__":
    print(json.dumps(train(parse_arguments())))
