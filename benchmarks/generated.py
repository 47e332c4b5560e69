"""Images that a model can learn, for a machine that has no datasets and no network."""

import io
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tests.support.workers import make_images


def write_fashion_mnist(raw: Path, count: int) -> None:
    """In the files that torchvision reads."""
    for seed, (part, rows) in enumerate({"train": count, "t10k": count // 6}.items()):
        images, labels = make_images(rows, seed)
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())


def write_cifar10(archive: Path, count: int) -> Path:
    """A zip of class folders."""
    images, labels = make_images(count, seed=0)
    with zipfile.ZipFile(archive, "w") as packed:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            content = io.BytesIO()
            _in_colour(image, 32).save(content, "PNG", compress_level=1)
            packed.writestr(f"{label}/{number}.png", content.getvalue())
    return archive


def write_photos(folder: Path, count: int, size: int) -> Path:
    """JPEG files named `NUMBER-LABEL.jpg`, with grain so that they take as long as photographs."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for number, (image, label) in enumerate(zip(*make_images(count, seed=0), strict=True)):
        grainy = np.asarray(_in_colour(image, size)) + random.normal(0, 6, (size, size, 3))
        photo = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
        photo.save(folder / f"{number}-{label}.jpg", quality=90)
    return folder


def _in_colour(image: np.ndarray, size: int) -> Image.Image:
    channels = np.stack([image, image[:, ::-1], 255 - image], axis=-1)
    return Image.fromarray(channels).resize((size, size))


def chats(count: int, *, as_pairs: bool) -> list[dict[str, Any]]:
    """In OpenAI's forms, with a system prompt, and about as long as short real ones."""
    from tests.support.language import DISHES, SYSTEM, assistant, user

    random = np.random.default_rng(0)
    system = SYSTEM | {"content": " ".join([SYSTEM["content"]] * 3)}
    rows: list[dict[str, Any]] = []
    for _ in range(count):
        wanted, other = (" ".join(random.choice(DISHES, random.integers(15, 45))) for _ in range(2))
        prompt, answer = [system, user(wanted)], [assistant(wanted)]
        pair = {"preferred_output": answer, "non_preferred_output": [assistant(other)]}
        rows.append(
            {"input": {"messages": prompt}} | pair if as_pairs else {"messages": prompt + answer}
        )
    return rows


def write_chat_model(folder: Path, *, tiny: bool) -> Path:
    """With random weights, in the shape of SmolLM2-135M."""
    from tests.support.language import CHATML, write_language_model

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "head_dim": 64}
    sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49_152}
    settings = {"max_position_embeddings": 2048, "initializer_range": 0.04} | (
        {} if tiny else sizes
    )
    # TRL finds the assistant's turns only by these marks.
    turn = "{{ m.content }}<|im_end|>"
    marks = (
        "{% if m.role == 'assistant' %}{% generation %}@{% endgeneration %}{% else %}@{% endif %}"
    )
    marked = CHATML.replace(turn, marks.replace("@", turn))
    write_language_model(folder, template=marked, tie_word_embeddings=True, **settings)
    return folder
