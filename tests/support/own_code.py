"""Writing users' code in a test: as real classes, whose source is then sent."""

import inspect

HEADER = """\
import os, random, signal, sys, time
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
"""


def own(definition, *helpers, **args):
    """The part of a spec for a class or function."""
    code = "\n".join([HEADER, *map(inspect.getsource, [*helpers, definition])])
    return {"code": code, "class": definition.__name__, "args": args}


def line_of(part, words):
    (number,) = (n for n, line in enumerate(part["code"].splitlines(), 1) if words in line)
    return number
