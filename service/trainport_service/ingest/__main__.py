"""The reading process. Its argument is a scratch folder that holds the request."""

import errno
import fcntl
import os
import resource
import select
import signal
import sys
from pathlib import Path

from trainport.refusal import Refusal
from trainport.resources import FieldError
from trainport_service.ingest.pipeline import ingest
from trainport_service.ingest.request import REQUEST_FILE, IngestRequest, Outcome

NICENESS = 10


def _die_with_the_service() -> None:
    """Have the kernel end us when our input closes. A thread could not while the GIL is held."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([sys.stdin], [], [], 0)[0]:
        sys.exit("The service has already gone.")


def _cap_memory(size_bytes: int) -> None:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    if ceiling == resource.RLIM_INFINITY or size_bytes < ceiling:
        resource.setrlimit(resource.RLIMIT_DATA, (size_bytes, ceiling))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _read(request: IngestRequest, scratch: Path) -> Outcome:
    try:
        return Outcome(manifest=ingest(request, scratch))
    except Refusal as refusal:
        return Outcome(refusal=FieldError(field=refusal.field, message=refusal.message))
    except MemoryError:
        message = (
            f"Reading it needs more than the {request.memory_bytes // 2**20:,} MiB of memory "
            "allowed. Send a part of it, a table as CSV, or smaller images."
        )
        return Outcome(refusal=FieldError(field="file", message=message))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return Outcome(disk_errno=errno.ENOSPC)


def main() -> None:
    _die_with_the_service()
    os.nice(NICENESS)
    scratch = Path(sys.argv[1])
    request = IngestRequest.model_validate_json((scratch / REQUEST_FILE).read_bytes())
    _cap_memory(request.memory_bytes)
    sys.stdout.write(_read(request, scratch).model_dump_json())


if __name__ == "__main__":
    main()
