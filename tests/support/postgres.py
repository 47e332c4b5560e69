"""A throwaway PostgreSQL server on loopback, set up as unlike SQLite as a real one might be."""

import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from tests.support.janitor import janitor

PASSWORD = "hunter2-secret"
# An order that ignores punctuation and case, and a time zone that is 13:45 off.
_INITDB = "--encoding=UTF8 --locale=C --locale-provider=icu --icu-locale=en-u-ka-shifted"
_SETTINGS = "-c timezone=Pacific/Chatham -c fsync=off -c listen_addresses=127.0.0.1"


def find_programs():
    """The folder of the server's programs, which Debian keeps off the PATH; None without one."""
    found = [
        *filter(None, [shutil.which("initdb")]),
        *Path("/usr/lib/postgresql").glob("*/bin/initdb"),
    ]
    return Path(found[-1]).resolve().parent if found else None


class Postgres:
    def __init__(self):
        self._programs = find_programs()
        # The server refuses to run as root, and no other account can enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="trainport-postgres-"))
        self._data = self._folder / "data"
        self._databases = set()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        self._afterwards = ExitStack()
        self._afterwards.enter_context(janitor(self._folder, self._data / "postmaster.pid", "QUIT"))
        password = self._folder / "password"
        password.write_text(PASSWORD)
        if self._user:
            for path in (self._folder, password):
                shutil.chown(path, self._user)
        options = ["--no-sync", "--username=tester", "--auth=password", f"--pwfile={password}"]
        self._run("initdb", *options, *_INITDB.split())
        self.start()
        return self

    def __exit__(self, *_):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        self._afterwards.close()

    def start(self):
        options = f"{_SETTINGS} -p {self.port} -k {self._folder}"
        self._run("pg_ctl", "start", "--log", self._folder / "log", "--options", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "--mode", mode)

    def url(self, name="postgres"):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def url_for(self, folder, options=""):
        """Of a database that is made for this folder when it is first asked for."""
        name = "test_" + hashlib.sha256(bytes(folder)).hexdigest()[:16]
        if name not in self._databases:
            self._databases.add(name)
            with psycopg.connect(self.url(), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def _run(self, program, *arguments):
        result = subprocess.run(
            [self._programs / program, "--pgdata", self._data, *arguments],
            user=self._user,
            cwd=self._folder,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
