"""Datasets by URL, from a real S3 server and from a stand-in for the Hub, both on loopback."""

import io
import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from botocore.exceptions import ReadTimeoutError
from PIL import Image

from tests.support.cluster import Cluster, wait_until
from tests.support.seaweed import BUCKET, HOW_TO_INSTALL, Seaweed, find_program
from trainport.client import Client
from trainport.errors import TrainportError
from trainport.settings import ServiceSettings
from trainport_service.data.importing import permitted
from trainport_service.errors import Rejection

TABLE = b"zip;price\n" + b"".join(b"0%d;%d\n" % (n % 3, n) for n in range(30))
DATA = f"s3://{BUCKET}/imports/data"
ORDERS = "hf://datasets/lab/orders"


def picture(shade):
    Image.new("L", (8, 8), shade).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


FILES = {"prices ä+1.csv": TABLE, "binary.csv": bytes(100)}
FILES |= {f"pets/{'cat' if n % 2 else 'dog'}/{n}.png": picture(n) for n in range(40)}


class Hub(BaseHTTPRequestHandler):
    """One repository. As on the real one, a file's content lies behind a redirect."""

    asked = []
    hung_up = threading.Event()

    def do_GET(self):
        self.asked.append(path := unquote(urlsplit(self.path).path))
        name = path.removeprefix("/stored/")
        if path.startswith("/datasets/lab/orders/resolve/main/"):
            self.reply(302, Location=f"/stored/{self.path.partition('/main/')[2]}")
        elif folder := path.partition("/api/datasets/lab/orders/tree/main/")[2]:
            found = [(name, len(FILES[name])) for name in FILES if name.startswith(f"{folder}/")]
            entries = [{"type": "file", "oid": "0", "path": n, "size": size} for n, size in found]
            self.reply(200, json.dumps(entries).encode())
        elif name == "huge.csv":
            self.reply(200, length=2**40)
        elif name == "cut.csv":
            self.reply(200, TABLE, length=2 * len(TABLE))
        elif name == "slow.csv":
            self.reply(200, length=2**30)
            try:
                while not self.hung_up.wait(0.02):
                    self.wfile.write(TABLE)
            except OSError:
                self.hung_up.set()
        else:
            self.reply(200 if name in FILES else 404, FILES.get(name, b""))

    def reply(self, status, content=b"", length=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def seaweed():
    if find_program() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(HOW_TO_INSTALL)
    with Seaweed() as server:
        yield server


@pytest.fixture(scope="module")
def service(seaweed, tmp_path_factory):
    with suppress(ReadTimeoutError):  # A server that has just started may stall for a while.
        seaweed.overwrite("imports/first", TABLE)
    for name, content in FILES.items():
        seaweed.overwrite(f"imports/data/{name}", content)
    seaweed.overwrite("imports/data2/prices.csv", TABLE)
    folder = tmp_path_factory.mktemp("importing")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder)}
        env |= seaweed.env() | {"HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        settings = {"allow_source": f"{DATA}, {ORDERS}/", "storage": f"{DATA}/inner/own"}
        try:
            with Cluster(folder, env=env, **settings) as running:
                yield running
                assert "Traceback" not in running.service.output()
        finally:
            hub.shutdown()


def post(service, url, wait=60, **options):
    return service.http.post("/v1/datasets", params={"wait": wait}, json={"url": url} | options)


@pytest.mark.parametrize("root", [DATA, ORDERS])
def test_a_file_gives_what_its_upload_does_and_a_folder_gives_its_images(service, root):
    url, types = f"{root}/prices ä+1.csv", {"zip": "category"}
    with Client(service.url) as client:
        imported = client.import_dataset(url, types=types).model_dump(mode="json")
        pets = client.import_dataset(f"{root}/pets/")
        with pytest.raises(TrainportError, match=r"^url: "):
            client.import_dataset(f"{root}/binary.csv")
    sent = {"files": {"file": ("prices ä+1.csv", TABLE)}, "data": {"types": "zip:category"}}
    uploaded = service.call("POST", "/v1/datasets", **sent).json()
    assert {key for key in uploaded if uploaded[key] != imported[key]} == {
        "id",
        "created_at",
        "url",
    }
    assert imported["url"] == url
    assert (pets.name, pets.rows, pets.classes, pets.in_place) == (
        "pets",
        40,
        ["cat", "dog"],
        False,
    )


@pytest.mark.parametrize(
    ("url", "status"),
    [
        (f"{DATA}2/prices.csv", 403),
        (f"s3://{BUCKET}/imports/", 403),
        (f"{DATA}/inner/own/some/file", 403),
        (f"{DATA}/inner/", 403),
        (f"{ORDERS}2/prices.csv", 403),
        ("hf://datasets/other/orders/prices.csv", 403),
        (f"{DATA}/../data2/prices.csv", 422),
        (f"{DATA}/%2e%2e/data2/prices.csv", 422),
        (f"{DATA}/..%2Fdata2/prices.csv", 422),
        (f"{DATA}/..\\data2/prices.csv", 422),
        (f"{DATA}/inner//own/file", 422),
        (f"{DATA}/inner/./own/file", 422),
        (f"{ORDERS}/../../../../other/orders/resolve/main/prices.csv", 422),
        (f"{ORDERS}@../prices.csv", 422),
        (ORDERS, 422),
        ("hf://lab/orders/prices.csv", 422),
        ("file:///prices.csv", 422),
    ],
)
def test_no_other_source_is_read(service, url, status):
    asked = len(Hub.asked)
    reply = post(service, url, wait=0)
    assert (reply.status_code, len(Hub.asked)) == (status, asked), reply.text


def test_none_is_allowed_by_default_and_a_bad_prefix_is_refused():
    with pytest.raises(Rejection, match="--allow-source"):
        permitted(ServiceSettings(), f"{DATA}/prices.csv")
    for prefix in ("s3://", "data", f"{DATA}/.."):
        with pytest.raises(ValueError, match="allow_source"):
            ServiceSettings(allow_source=prefix)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (f"{DATA}/absent.csv", "no such file"),
        (f"{DATA}/absent/", "no file in that folder"),
        (f"{ORDERS}/absent.csv", "no such file"),
        (f"{ORDERS}/huge.csv", "larger than 50 GiB"),
        (f"{ORDERS}/cut.csv", "could not be read"),
    ],
)
def test_what_cannot_be_fetched_whole_is_refused_and_nothing_is_kept(service, url, words):
    (fault,) = post(service, url).json()["errors"]
    assert (fault["field"], words in fault["message"]) == ("url", True), fault
    assert url not in [each["url"] for each in service.call("GET", "/v1/datasets").json()["data"]]


def test_deleting_a_dataset_stops_its_download(service):
    dataset = post(service, f"{ORDERS}/slow.csv", wait=0).json()
    wait_until(lambda: "/stored/slow.csv" in Hub.asked, "the download")
    service.call("DELETE", f"/v1/datasets/{dataset['id']}")
    assert Hub.hung_up.wait(60)
