"""The optional parts of Trainport, and the command that adds one to any installation."""

import shlex
from importlib.util import find_spec

# Each module with its requirement. A test holds this to pyproject.toml.
EXTRAS = {
    "huggingface": {"transformers": "transformers>=5.6"},
    "llm": {
        "transformers": "transformers>=5.6",
        "peft": "peft>=0.22",
        "bitsandbytes": "bitsandbytes>=0.51",
    },
    "mlflow": {"mlflow": "mlflow-skinny>=3.19"},
    "onnx": {
        "onnx": "onnx>=1.18",
        "onnxruntime": "onnxruntime>=1.22",
        "onnxscript": "onnxscript>=0.6.2",
    },
    "postgres": {"psycopg": "psycopg[binary]>=3.2.1"},
    "s3": {"boto3": "boto3>=1.36"},
    "tensorboard": {"tensorboard": "tensorboard>=2.20"},
    "timm": {"timm": "timm>=1.0.20"},
}


def is_installed(extra: str) -> bool:
    return all(map(find_spec, EXTRAS[extra]))


def install_command(*extras: str) -> str:
    """No index has Trainport, so it names the packages."""
    requirements = dict.fromkeys(each for extra in extras for each in EXTRAS[extra].values())
    return shlex.join(["pip", "install", *requirements])


def how_to_get(*extras: str, where: str) -> str:
    """Completes "It needs …"."""
    command = install_command(*extras)
    return f"the extra trainport[{','.join(extras)}]. Run `{command}` in {where}'s environment"
