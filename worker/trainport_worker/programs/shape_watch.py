"""Watches a forward pass, to say afterwards which shape a line got and which it wanted."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainport_worker.runtime.blame import Blame

Shape = tuple[int, ...]


class ShapeWatch(TorchFunctionMode):
    def __init__(self, rows: int, blame: Blame) -> None:
        super().__init__()
        self.failure = ""
        """What the call that raised was given."""
        self._rows = rows
        self._blame = blame
        self._reshapes: dict[int, str] = {}

    def reshape_to(self, rows: int) -> str:
        """The line that turned the batch's rows into this many."""
        return self._reshapes.get(rows, "")

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        try:
            result = func(*args, **kwargs or {})
        except Exception:
            self.failure = _mismatch(name, args)
            raise
        self.failure = ""
        is_reshape = name in ("view", "reshape", "flatten") and isinstance(result, Tensor)
        if is_reshape and args and args[0].shape[:1] == (self._rows,) != result.shape[:1]:
            self._note_reshape(name, args, result)
        return result

    def _note_reshape(self, name: str, args: Sequence[Any], result: Tensor) -> None:
        frame = self._blame.innermost(traceback.extract_stack())
        if frame and result.dim():
            self._reshapes[len(result)] = (
                f"{self._blame.place(frame)} makes {len(result)} rows out of {self._rows}. "
                f"{_mismatch(name, args)}"
            )


def _mismatch(name: str, args: Sequence[Any]) -> str:
    shapes = [tuple(argument.shape) for argument in args if isinstance(argument, Tensor)]
    if not shapes:
        return ""
    got, wanted = shapes[0], _wanted(name, args, shapes)
    if wanted is None:
        return f"`{name}` was given the shapes {' and '.join(map(str, shapes[:3]))}."
    if wanted == got:
        return ""
    sizes = f" Each row has {math.prod(got[1:])} values." * (name in ("view", "reshape"))
    return f"`{name}` got the shape {got} and wanted {wanted}.{sizes}"


def _wanted(name: str, args: Sequence[Any], shapes: list[Shape]) -> Shape | None:
    got = shapes[0]
    if name in ("view", "reshape") and len(args) > 1:
        return tuple(args[1] if isinstance(args[1], Sequence) else args[1:])
    if len(shapes) < 2:
        return None
    weight = shapes[1]
    if name == "linear":
        return (*got[:-1], weight[-1])
    if name in ("conv1d", "conv2d", "conv3d") and len(got) == len(weight):
        groups = args[6] if len(args) > 6 else 1
        return (got[0], weight[1] * groups, *got[2:])
    if name == "batch_norm":
        return (*got[:1], weight[0], *got[2:])
    return None
