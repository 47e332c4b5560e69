"""What torchrun starts for each rank. It runs the script as plain `python` would, with a pipe of
its own for output, and tells the host of its start and its end.

It is run by its path, and imports nothing of Trainport's. It exits with 0 whatever the script
does, so that torchrun leaves the ending of the other ranks to the host.
"""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def main(folder: Path) -> None:
    index = os.environ.get("LOCAL_RANK", "0")
    launch = json.loads((folder / "launch.json").read_bytes())
    # Unlike the ignoring that this process inherits, a handler is not passed on to the script.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    hook = Path(__file__).with_name("hook")
    own = {
        launch["pipe"]: str(folder / f"reports-{index}"),
        "TRAINPORT_LIFE_PIPE": str(folder / f"life-{index}"),
        "PYTHONPATH": f"{hook}{os.pathsep}{launch['env']['PYTHONPATH']}",
    }
    with (
        (folder / f"output-{index}").open("wb") as output,
        (folder / f"life-{index}").open("wb", buffering=0) as life,
    ):
        script = subprocess.Popen(
            launch["command"],
            cwd=launch["folder"],
            env=os.environ | launch["env"] | own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        life.write(b"started %d\n" % script.pid)
        code = script.wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(script.pid, signal.SIGKILL)
        life.write(b"exited %d\n" % code)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
