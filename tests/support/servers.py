"""Real WSGI servers on loopback, each in processes of its own."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATIENCE = 120

_GUNICORN = {
    "sync": [],
    "gthread": ["--worker-class=gthread", "--threads=16"],
    "gevent": ["--worker-class=gevent"],
    "gevent-preload": ["--worker-class=gevent", "--preload"],
}
KINDS = [*_GUNICORN, "waitress", "development"]

if find_spec("granian"):  # It is installed with the benchmarks.
    KINDS.append("granian")


@dataclass(frozen=True)
class Server:
    port: int
    pid: int
    #: The ids of the processes that first answered requests.
    workers: list[int]
    log_path: Path

    @property
    def origin(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def url(self):
        """The MCP endpoint."""
        return f"{self.origin}/mcp"

    def log(self):
        """All that the server has printed so far."""
        return self.log_path.read_text(errors="replace")


@contextlib.contextmanager
def serve(factory, kind="gthread", *, workers=1, env=None, options=()):
    """Run ``"module:create_app()"`` until the block ends, and give a ``Server``.

    The call may have literal arguments. Every worker has made its app by the time the
    block starts. ``SERVER_ORIGIN`` in the app's environment says where it is served.
    ``workers`` and ``options`` are gunicorn's.
    """
    with contextlib.ExitStack() as stack:
        log_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        announced, announce = os.pipe()
        ready = stack.enter_context(open(announced, "rb", buffering=0))

        # The server inherits a bound socket, so nobody can take the port meanwhile.
        with (
            socket.create_server(("127.0.0.1", 0), backlog=2048) as listener,
            open(announce, "wb"),
            log_path.open("ab") as log,
        ):
            port = listener.getsockname()[1]
            process = subprocess.Popen(
                _command(factory, kind, listener.fileno(), workers, options),
                cwd=ROOT,
                env=os.environ
                | {"SERVER_ORIGIN": f"http://127.0.0.1:{port}"}
                | {"SERVER_READY_FD": str(announce), "PYTHONUNBUFFERED": "1"}
                | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno(), announce],
                start_new_session=True,
            )

        stack.callback(_stop, process)
        server = Server(port, process.pid, [], log_path)

        try:
            server.workers.extend(_next_worker(ready) for _ in range(workers))

            if kind == "granian":
                _wait_until_listening(port)

            yield server
        finally:
            # pytest shows this beside a failure.
            print(server.log(), end="", file=sys.stderr)


def _command(factory, kind, fd, workers, options):
    if kind not in _GUNICORN:
        assert workers == 1 and not options, f"{kind} takes no gunicorn options."
        return [sys.executable, "-m", "tests.support.launch", kind, factory, str(fd)]

    return [
        *(sys.executable, "-m", "gunicorn", "--config=python:tests.support.launch"),
        *(f"--bind=fd://{fd}", f"--workers={workers}", "--timeout=120"),
        *(*_GUNICORN[kind], *options, factory),
    ]


def _next_worker(ready):
    readable, _, _ = select.select([ready], [], [], _PATIENCE)
    line = ready.readline() if readable else b""
    assert line, "The server did not start. Its log is in the captured stderr."
    return int(line)


def _wait_until_listening(port):
    until = time.monotonic() + _PATIENCE

    while time.monotonic() < until:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return

        time.sleep(0.05)


def _stop(process):
    """End the server's own process group, stuck handlers and all."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)

    process.wait()
