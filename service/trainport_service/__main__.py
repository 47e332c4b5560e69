"""`python -m trainport_service`, set up through `TRAINPORT_*` variables."""

import gc
import signal
import sys


def main() -> int:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    gc.disable()  # Imports leave no garbage, and looking for it takes a sixth of their time.
    # Imported late, so that a signal during this slow second also ends the service quietly.
    from trainport_service.errors import CannotStart
    from trainport_service.server import read_settings, serve
    from trainport_service.web.request_log import configure_logging

    gc.freeze()
    gc.enable()
    configure_logging()
    try:
        serve(read_settings())
    except CannotStart as refusal:
        print(f"The service cannot start. {refusal}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
