"""Small datasets with a rule to learn, and the calls that upload them and predict."""

import csv
import io
import re
import zipfile
from datetime import date, timedelta
from pathlib import Path
from random import Random

from openpyxl import Workbook
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def to_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def to_xlsx(rows, **number_formats):
    book, content = Workbook(), io.BytesIO()
    book.active.append(list(rows[0]))
    for row in rows:
        book.active.append(list(row.values()))
    for header, *cells in book.active.columns:
        for cell in cells:
            cell.number_format = number_formats.get(header.value, cell.number_format)
    book.save(content)
    return content.getvalue()


def upload(cluster, content, **options):
    """`content` is a file's bytes, or a list of rows."""
    file = ("upload", to_csv(content) if isinstance(content, list) else content)
    return cluster.call("POST", "/v1/datasets", files={"file": file}, data=options).json()["id"]


def predict(cluster, job, inputs, **options):
    """`inputs` is a list, or a file's bytes."""
    url = f"/v1/jobs/{job['id']}/predict"
    if isinstance(inputs, list):
        return cluster.call("POST", url, json={"inputs": inputs, **options}).json()["data"]
    return cluster.call("POST", url, files={"file": ("rows", inputs)}, data=options).json()["data"]


def houses(count, seed=0):
    """Sorted by `grade`, with an id, a category, a date, missing values and a large target."""
    random, rows = Random(seed), []
    for _ in range(count):
        area, town = random.uniform(30, 200), random.choice(["Aue", "Bonn", "Celle"])
        sold = date(2020, 1, 1) + timedelta(random.randrange(1500))
        price = 2000 * area + 100_000 * (town == "Bonn") + 40_000 * (sold.weekday() > 4)
        rows.append(
            {
                "area": round(area, 1),
                "rooms.total": random.choice([2, 3, 4, None]),
                "town": town,
                "sold": sold.isoformat(),
                "price": round(price + random.gauss(0, 2000), 2),
                "grade": 1 if area < 80 else 2 if area < 150 else 10,
            }
        )
    rows.sort(key=lambda row: row["grade"])
    return [{"id": number, **row} for number, row in enumerate(rows, start=1)]


def reviews(count, good, bad, filler, joiner):
    random = Random(0)
    rows = []
    for number in range(count):
        words = [*random.choices(filler, k=12), random.choice(good if number % 2 else bad)]
        random.shuffle(words)
        rows.append({"review": joiner.join(words), "label": 1 if number % 2 else -1})
    return rows


def ratings(users=40, items=30):
    random = Random(0)
    return [
        {
            "who": user,
            "what": f"item-{item}",
            "stars": 3 + (1 - 2 * (user % 2 != item % 2)) + item % 3 - 1,
        }
        for user in range(100, 100 + users)
        for item in range(items)
        if random.random() < 0.8
    ]


def encoded(image, image_format="PNG", **options):
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def coloured_images(count, prefix="", colours=COLOURS):
    """In every size, mode and format; the folder is the colour."""
    random, files = Random(len(prefix)), {}
    kinds = [
        ("RGB", "JPEG", "JPG"),
        ("CMYK", "JPEG", "jpeg"),
        ("RGBA", "PNG", "png"),
        ("P", "GIF", "gif"),
    ]
    for name in colours:
        for number in range(count):
            mode, image_format, suffix = kinds[number % len(kinds)]
            shade = tuple(level + random.randint(-25, 25) for level in COLOURS[name])
            image = Image.new("RGB", (random.randint(20, 60), random.randint(20, 60)), shade)
            files[f"{prefix}{name}/{number}.{suffix}"] = encoded(image.convert(mode), image_format)
    return files


def documented(cluster, job, folder, monkeypatch):
    """The functions of the page on using a model, run beside a job's files."""
    for name in ("model.json", "model.safetensors"):
        (folder / name).write_bytes(cluster.artifact(job["id"], name))
    page = (Path(__file__).parents[2] / "docs" / "using-a-model.md").read_text()
    monkeypatch.chdir(folder)
    functions = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), functions)
    return functions
