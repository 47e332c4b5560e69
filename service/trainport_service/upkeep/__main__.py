"""`python -m trainport_service.upkeep backup DIR|restore DIR|move`, set up by `TRAINPORT_*`."""

import os
import signal
import sys
from pathlib import Path


def main(verb: str, folder: str = "") -> int:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    os.umask(0o077)  # The tables hold the hashes of keys, and the secrets of webhooks.
    try:
        if verb == "move":
            return _move()
        return _run(verb, Path(folder).expanduser().absolute())
    except KeyboardInterrupt:
        state = ". Run it again to go on" if verb == "move" else ", and is undone"
        print(f"The {verb} was interrupted{state}.", file=sys.stderr)
        return 130


def _run(verb: str, folder: Path) -> int:
    # Imported late, so that a signal during this slow second also ends the program quietly.
    from trainport.settings import ServiceSettings
    from trainport_service.errors import CannotStart
    from trainport_service.storage.bucket import BucketAway
    from trainport_service.upkeep.backup import back_up
    from trainport_service.upkeep.restore import restore

    settings = ServiceSettings()
    try:
        contents = {"backup": back_up, "restore": restore}[verb](settings, folder)
    except (CannotStart, OSError, BucketAway) as error:
        print(f"Error: The {verb} failed. {error}", file=sys.stderr)
        return 2
    done = f"Backed up to {folder}" if verb == "backup" else f"Restored to {settings.data_dir}"
    print(f"{done}: {contents.summary()}.")
    if contents.missing:
        print(
            "Warning: some stored files were gone from the service's storage before the backup "
            f"({len(contents.missing):,}). Its backup.json lists them as `missing`.",
            file=sys.stderr,
        )
    return 0


def _move() -> int:
    from trainport.settings import LOCAL, ServiceSettings
    from trainport_service.errors import CannotStart
    from trainport_service.storage.bucket import BucketAway
    from trainport_service.upkeep.move import move

    def show(done: int, count: int) -> None:
        if sys.stderr.isatty():
            print(
                f"{done:,} of {count:,} files", end="\n" if done == count else "\r", file=sys.stderr
            )

    settings = ServiceSettings()
    try:
        moved = move(settings, show)
    except (CannotStart, OSError, BucketAway) as error:
        print(f"Error: The move failed, and nothing is lost. {error}", file=sys.stderr)
        return 2
    place = settings.storage
    where, flag = (
        (settings.data_dir, "no --storage") if place == LOCAL else (place, f"--storage {place}")
    )
    print(f"All files ({moved.files:,}) are in {where}. Start the service with {flag}.")
    if moved.missing:
        print(f"Warning: some were gone before the move ({moved.missing:,}).", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
