"""The orders in which jobs can be listed. A minus reverses one."""

from typing import Literal

JobOrder = Literal[
    "-created_at", "created_at", "name", "-name", "loss", "-loss", "val_loss", "-val_loss", "queue"
]
