"""Fixtures for any test that needs a store, or several workers that share one."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.redis import redis_server

from .remote import Remote, serve_app


@pytest.fixture
def redis():
    """A Redis that the test may stop or freeze."""
    with redis_server() as server:
        yield server


@pytest.fixture(params=["memory", "redis"])
def storage_uri(request):
    if request.param == "memory":
        return "memory://"

    return request.getfixturevalue("redis").uri


@dataclass
class Cluster:
    files: Path
    servers: list

    process_limit = 4
    principal_limit = 2

    def mark(self, client, name):
        """The file that says something of a client's user to the app."""
        return self.files / f"{client.user}.{name}"


@pytest.fixture(scope="session", params=["memory", "redis"])
def cluster(request, tmp_path_factory):
    """One process on the memory store, or three of different kinds on Redis."""
    files = tmp_path_factory.mktemp("cluster")
    config = {
        "MCP_MAX_CONCURRENCY": Cluster.process_limit,
        "MCP_MAX_CONCURRENCY_PER_PRINCIPAL": Cluster.principal_limit,
        "MCP_MAX_STREAMS_PER_PRINCIPAL": 50,
    }

    with ExitStack() as stack:
        uri, kinds = "memory://", ["gthread"]

        if request.param == "redis":
            uri = stack.enter_context(redis_server()).uri
            kinds += ["gevent", "gevent-preload"]

        # A stream that a test has left keeps its thread until a keep-alive fails.
        threads = {"gthread": ["--threads=100"]}
        servers = [
            serve_app(files, uri, kind, options=threads.get(kind, ()), **config)
            for kind in kinds
        ]
        yield Cluster(files, [stack.enter_context(each) for each in servers])


@pytest.fixture
def connect(cluster):
    """Makes clients of the cluster, each for a user whom no other test has."""
    with ExitStack() as stack:

        def connect(suffix="", servers=None, legacy=False):
            user = secrets.token_hex(6)
            client = Remote(servers or cluster.servers, user + suffix)
            client.user = user
            stack.enter_context(client)
            stack.callback(cluster.mark(client, "released").touch)

            if legacy:
                client.initialize()

            return client

        yield connect
