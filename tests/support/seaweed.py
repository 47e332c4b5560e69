"""A throwaway SeaweedFS on loopback: a real S3 server, which checks signatures and checksums."""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.cluster import wait_until
from tests.support.janitor import janitor

BUCKET, KEY_ID, SECRET = "trainport", "tester", "seaweed-hunter2"
HOW_TO_INSTALL = (
    "SeaweedFS is not installed. Put `weed` on the PATH, or run `micromamba create -p .seaweedfs "
    "-c conda-forge seaweedfs`."
)
PORT_OPTIONS = [
    f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
]
_OPTIONS = (
    "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 "
    "-s3.port.iceberg=0 -volume.max=100 -master.volumeSizeLimitMB=1024 -volume.minFreeSpace=100MiB"
)


def find_program():
    return shutil.which("weed") or shutil.which(Path(__file__).parents[2] / ".seaweedfs/bin/weed")


class Seaweed(ExitStack):
    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="trainport-seaweed-"))
        self._pid_file = self._folder / "pid"
        self.enter_context(janitor(self._folder, self._pid_file, "KILL"))
        self._ports = dict(zip(PORT_OPTIONS, free_ports(len(PORT_OPTIONS)), strict=True))
        self.port = self._ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": KEY_ID, "credentials": keys, "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=10),
        )
        self.callback(self.client.close)
        self.callback(self.kill)
        self.start()
        return self

    def start(self):
        # The memory of an election would cost fifteen seconds of waiting for the old leader.
        shutil.rmtree(self._folder / f"m{self._ports['master.port']}", ignore_errors=True)
        places = {
            "dir": "",
            "s3.config": "s3.json",
            "s3.localSocket": "s3",
            "filer.localSocket": "f",
        }
        options = self._ports | {name: self._folder / path for name, path in places.items()}
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [
                    find_program(),
                    "server",
                    *_OPTIONS.split(),
                    *(f"-{k}={v}" for k, v in options.items()),
                ],
                env={"HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                cwd=self._folder,
                stdout=log,
                stderr=log,
            )
        self._pid_file.write_text(str(self.process.pid))
        wait_until(self._takes_files, "SeaweedFS", timeout=120)

    def kill(self):
        self._pid_file.unlink(missing_ok=True)
        self.process.kill()
        self.process.wait()
        remove_sockets(self._ports.values())

    def env(self, url=None):
        """All that a program needs, so that it looks for no other host and no other credentials."""
        return {
            "AWS_ENDPOINT_URL": url or self.url,
            "AWS_ENDPOINT_URL_S3": url or self.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def new_place(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}"

    def files(self, place):
        """The keys of the stored files, by their ids."""
        pages = self.client.get_paginator("list_objects_v2").paginate(**_under(place))
        keys = [each["Key"] for page in pages for each in page.get("Contents", [])]
        return {key.rpartition("/")[2]: key for key in keys if not key.endswith("/trainport")}

    def unfinished(self, place):
        return self.client.list_multipart_uploads(**_under(place)).get("Uploads", [])

    def overwrite(self, key, content):
        if content is None:
            self.client.delete_object(Bucket=BUCKET, Key=key)
        else:
            self.client.put_object(Bucket=BUCKET, Key=key, Body=content)

    def _takes_files(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-3000:]
        with suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**16))


def remove_sockets(ports):
    """The server has no option to put these elsewhere."""
    for port in ports:
        for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            path.unlink(missing_ok=True)


def _under(place):
    return {"Bucket": BUCKET, "Prefix": place.removeprefix(f"s3://{BUCKET}/") + "/"}


def free_ports(count):
    """Below those that the kernel hands out, so that none is taken while the server is down."""
    with ExitStack() as probes:
        ports = []
        while len(ports) < count:
            with suppress(OSError):
                address = "127.0.0.1", random.SystemRandom().randrange(20_000, 30_000)
                ports.append(probes.enter_context(socket.create_server(address)).getsockname()[1])
        return ports
