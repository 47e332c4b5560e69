"""`python -m trainport_service.upkeep backup|restore DIR`, set up by `TRAINPORT_*` variables."""

import os
import signal
import sys
from pathlib import Path


def main(verb: str, folder: str) -> int:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    os.umask(0o077)  # The tables hold the hashes of keys, and the secrets of webhooks.
    try:
        return _run(verb, Path(folder).expanduser().absolute())
    except KeyboardInterrupt:
        print(f"The {verb} was interrupted, and is undone.", file=sys.stderr)
        return 130


def _run(verb: str, folder: Path) -> int:
    # Imported late, so that a signal during this slow second also ends the program quietly.
    from trainport.settings import ServiceSettings
    from trainport_service.errors import CannotStart
    from trainport_service.upkeep.backup import back_up
    from trainport_service.upkeep.restore import restore

    settings = ServiceSettings()
    try:
        contents = {"backup": back_up, "restore": restore}[verb](settings, folder)
    except (CannotStart, OSError) as error:
        print(f"Error: The {verb} failed. {error}", file=sys.stderr)
        return 2
    done = f"Backed up to {folder}" if verb == "backup" else f"Restored to {settings.data_dir}"
    print(f"{done}: {contents.summary()}.")
    if contents.missing:
        print(
            "Warning: some stored files were gone from the service's disk before the backup "
            f"({len(contents.missing):,}). Its backup.json lists them as `missing`.",
            file=sys.stderr,
        )
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
