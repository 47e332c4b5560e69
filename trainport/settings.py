"""The settings of the service and the worker. Each is a flag and a `TRAINPORT_*` variable."""

import re
import socket
from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import AfterValidator, ByteSize, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from trainport.addresses import DEFAULT_URL
from trainport.keys import KEY_CHARACTERS
from trainport.sources import Source, prefixes_in
from trainport.spec import DeviceCount, Name

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]

LOCAL = "local"
"""As `storage`, the data folder."""
HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
BUCKET_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
MLFLOW_SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")


def _place(text: str) -> str:
    text = text.rstrip("/")
    is_bucket = re.fullmatch(
        r"s3://[\w.-]{3,255}(/(?!\.+(/|$))[\w.=-]{1,100}){0,8}", text, re.ASCII
    )
    if text != LOCAL and not is_bucket:
        raise ValueError("write it as s3://BUCKET/PREFIX, or as local")
    return text


def _sources(text: str) -> str:
    for prefix in prefixes_in(text):
        Source.parse(prefix)
    return text


def _server(text: str) -> str:
    """With no login, which MLflow would quote in its errors."""
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", text):
        raise ValueError(
            "write it as http://HOST:PORT, and give any login as MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD"
        )
    return text.rstrip("/")


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not KEY_CHARACTERS.fullmatch(text):
        raise ValueError("give the one word that `trainport keys create` printed")
    return SecretStr(text)


class _Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRAINPORT_", env_ignore_empty=True, frozen=True)

    data_dir: Folder = Field(default_factory=lambda: user_data_path("trainport"))
    data_root: Folder | None = None
    """A shared disk from which datasets may be registered by path."""
    allow_code: bool = False


class ServiceSettings(_Settings):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    database_url: str | None = None
    """By default a SQLite file in `data_dir`."""
    storage: Annotated[str, AfterValidator(_place)] = LOCAL
    """Where stored files are kept."""
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 30
    allow_webhooks_to: str | None = None
    """Networks, with commas between, that webhooks may reach though they are not public."""
    allow_source: Annotated[str, AfterValidator(_sources)] | None = None
    """Prefixes of URLs, with commas between, from which datasets may be imported."""
    mlflow_url: Annotated[str, AfterValidator(_server)] | None = None
    """The MLflow server to which every job is mirrored."""
    mlflow_experiment: Name = "trainport"


class WorkerSettings(_Settings):
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] = DEFAULT_URL
    api_key: Annotated[SecretStr, AfterValidator(_fit_for_a_header)] | None = None
    advertise_host: Name | None = None
    """The address at which other workers' ranks reach this one."""
    name: Name = Field(default_factory=socket.gethostname)
    gpus: Annotated[str, Field(pattern=r"^\d+(,\d+)*$")] | None = None
    """Indices among the GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    cpu_devices: DeviceCount | None = None
    datasets_dir: Folder | None = None
    """torchvision's root; by default a folder in `data_dir`."""
    cache_limit: ByteSize = ByteSize(50 * 10**9)
    warm_memory: ByteSize | None = None
    """For models that are kept warm on the CPU; by default half of the machine's."""
    exit_when_idle: Annotated[float, Field(ge=0, le=1e9)] | None = None
