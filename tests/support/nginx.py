"""A real nginx in front of a service."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.cluster import wait_until

CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream}; {settings} }} }}
}}
"""


@contextmanager
def nginx_before(upstream, folder, settings=""):
    """Gives its URL."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program and not os.environ.get("CI"):
        pytest.skip("nginx is not installed")
    assert program, "CI needs nginx"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = CONFIG.format(port=port, upstream=upstream, settings=settings)
    (folder / "nginx.conf").write_text(config)
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists(), "nginx")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
