"""A real ``redis-server`` of a test's own, which can be stopped and frozen."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile

import pytest
import redis


def reserve_port():
    """A socket that is bound but not listening, which keeps a port free for Redis."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class RedisServer:
    def __init__(self, directory, options):
        self._options = ["--bind", "127.0.0.1", "--save", "", "--dir", directory]
        self._options += options
        self._process = None
        self._reservation = reserve_port()
        self.port = self._reservation.getsockname()[1]
        self.uri = f"redis://127.0.0.1:{self.port}/0"

    def client(self):
        return redis.Redis.from_url(self.uri, decode_responses=True)

    def start(self):
        """Start with no data, and return once connections are accepted."""
        self._process = subprocess.Popen(
            ["redis-server", "--port", str(self.port), *self._options],
            stdout=subprocess.PIPE,
            text=True,
        )
        log = []

        for line in self._process.stdout:
            if "ready to accept connections" in line.lower():
                return

            log.append(line)

        raise AssertionError("Redis did not start:\n" + "".join(log))

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def freeze(self):
        """Leave connections open, and answer none of them."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.stop()
        self._reservation.close()


@contextlib.contextmanager
def redis_server(*options):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed.")

    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(RedisServer(directory, options)) as server,
    ):
        server.start()
        yield server
