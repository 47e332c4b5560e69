"""Tiny language models of several families, chats with a rule to learn, and plain transformers."""

import json
from functools import cache
from random import Random

import tokenizers
import torch
import torch.nn.functional as F
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It writes the BOS token, has no generation prompt, and joins the answer on with a space.
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}"
    "{{ eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
SYSTEM = {"role": "system", "content": "Confirm the order in a few words."}
DISHES = ["soup", "rice", "cake", "tea", "fish"]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def orders(count, seed=0):
    """Their answers differ in length, and no two rows are the same."""
    random, rows = Random(seed), []
    for number in range(count):
        dish = random.choice(DISHES)
        answer = f"one {dish}" + " with pleasure" * (DISHES.index(dish) % 3)
        rows.append({"messages": [SYSTEM, user(f"table {number} wants {dish}"), assistant(answer)]})
    return rows


def preferences(count):
    return [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [assistant("we have none")]}
        for chat in (row["messages"] for row in orders(count))
    ]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@cache
def _vocabulary(*, adds_bos):
    """Byte-level, so that it can write any text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"{m['role']} {m['content']}" for row in orders(40) for m in row["messages"]]
    backend.train_from_iterator(texts, trainer)
    if adds_bos:
        add = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        backend.post_processor = add
    return backend.to_str()


def write_language_model(
    folder, family="llama", template=CHATML, eos="<|im_end|>", adds_bos=False, **settings
):
    """The pad token is the EOS token, as it often is."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(_vocabulary(adds_bos=adds_bos)),
        chat_template=template,
        bos_token="<s>",
        eos_token=eos,
        pad_token=eos,
    )
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        family, **SIZES | ids | {"pad_token_id": None} | settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@torch.no_grad()
def plain_losses(model, folder, chat):
    """Of the last answer's tokens, up to the one that ends it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1])
    logits = model.eval()(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
    return F.cross_entropy(logits.float(), ids[len(prompt) :], reduction="none")


def plain_answer(model, folder, chat, max_tokens=20):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.eval().generate(**prompt, max_new_tokens=max_tokens)[
        0, prompt["input_ids"].shape[1] :
    ]
    return tokenizer.decode(ids).removesuffix(tokenizer.eos_token)
