"""nginx, in front of the SuperLink. Flower's control API has no authentication, and shares a port
with the fleet API, so whoever reached that port could run code at every site."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

from fedunlearn.deployment.address import Address
from fedunlearn.deployment.authority import Credentials
from fedunlearn.errors import BadInput
from fedunlearn.processes.isolation import isolated
from fedunlearn.processes.starting import await_start

CONFIGURATION = """\
# Written by `fedunlearn deploy start`, each time that it runs.
daemon off;
{user}pid nginx.pid;
error_log stderr warn;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    upstream superlink {{
        server 127.0.0.1:{port} max_fails=0;
        keepalive 16;
        keepalive_timeout 2s;
    }}
    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate "{credentials.certificate}";
        ssl_certificate_key "{credentials.key}";
        client_max_body_size 32m;
        location /v1/receipts/ {{
            if ($request_uri !~ "^/v1/receipts/[0-9a-f]+/[0-9a-f]+$") {{ return 404; }}
            limit_except GET {{ deny all; }}
            proxy_pass http://127.0.0.1:{pickup_port};
            proxy_buffering off;
        }}
        location / {{
            # The target as it was sent, so that no dot, percent sign or second slash gets by.
            if ($request_uri !~ "^/v1/fleet/[a-z-]+$") {{ return 404; }}
            limit_except POST {{ deny all; }}
            proxy_pass https://superlink;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate "{credentials.authority}";
            # No part of a model is ever written to disk.
            proxy_buffering off;
            proxy_request_buffering off;
        }}
    }}
}}
"""


def find_nginx() -> str:
    places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if not (program := shutil.which("nginx", path=places)):
        raise BadInput("The server needs nginx; on Debian or Ubuntu: apt-get install nginx-light.")
    return program


@contextmanager
def proxy(
    listen: Address,
    port: int,
    pickup_port: int,
    credentials: Credentials,
    *,
    file: Path,
    folder: Path,
    log: Path,
) -> Iterator[Popen[bytes]]:
    """Pass on the fleet API to the SuperLink's `port`, and pickups of receipts. Nothing else."""
    user = "user root root;\n" if _has_no_other_user() else ""
    file.write_text(
        CONFIGURATION.format(
            user=user, listen=listen, port=port, pickup_port=pickup_port, credentials=credentials
        )
    )
    command = [find_nginx(), "-p", folder, "-c", file.resolve(), "-e", "stderr"]
    with log.open("ab") as output, isolated(command, folder, output) as process:
        # It writes this file once it has the port, which another program may be listening on.
        await_start((folder / "nginx.pid").exists, process, "nginx", log)
        yield process


def _has_no_other_user() -> bool:
    """As root, nginx hands its work to `nobody`, whom a rootless container may not have."""
    users = Path("/proc/self/uid_map")
    return os.geteuid() == 0 and users.exists() and users.read_text().split()[2:] == ["1"]
