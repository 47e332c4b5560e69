"""`python -m service`, set up through `TRAINPORT_*` variables."""

import logging
import signal
import sys


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    # Imported late, so that a signal during this slow second also ends the service quietly.
    from service.errors import CannotStart
    from service.server import read_settings, serve

    logging.basicConfig(format="%(asctime)s service: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("service").setLevel(logging.INFO)
    try:
        serve(read_settings())
    except CannotStart as refusal:
        print(f"The service cannot start. {refusal}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
