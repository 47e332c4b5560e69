"""Runs a module as `-m` would, with an agent that sends even tiny jobs' files as large ones."""

import runpy
import sys

from trainport_worker.agent import transfers

if __name__ == "__main__":
    transfers.MAX_WHOLE_BYTES = 10_000
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
