"""Python runs this before a script. It tells the host if an exception ends the script.

Output and exit code cannot tell that from a traceback that was caught and printed before
`sys.exit(1)`. It takes itself off the path again, and runs any `sitecustomize` that it hid.
"""

import os
import sys
from types import TracebackType

_life = os.environ.pop("TRAINPORT_LIFE_PIPE")
_show = sys.excepthook


def _tell_and_show(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    _show(kind, error, traceback)
    os.write(os.open(_life, os.O_WRONLY | os.O_NONBLOCK), b"raised %d\n" % os.getpid())


sys.excepthook = _tell_and_show
_own_folder, _, os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)
sys.path.remove(_own_folder)
del sys.modules["sitecustomize"]
# If there is no other, `site` takes the ImportError for that, and says nothing.
__import__("sitecustomize")
