"""What is particular to Redis: its keys, its URIs, and the processes that use it."""

import gc
import subprocess
import sys
import traceback

import pytest

from flask_questpie_mcp import (
    ConfigurationError,
    Grant,
    Principal,
    Workload,
    public_error_code,
)
from tests.support.apps import make_app
from tests.support.redis import redis_server, reserve_port
from tests.support.servers import ROOT
from tests.support.waiting import PATIENCE
from tests.support.wire import LEGACY, Wire


def worker(uri, **config):
    app, mcp = make_app(MCP_STORAGE_URI=uri, **config)
    mcp.tool("ping", access=True, scopes=False)(lambda args, ctx: {"ok": True})
    return app, mcp


def test_rate_limit(storage_uri):
    """Over its rate a principal is ``busy`` and told when to retry; others aren't."""
    app, _ = worker(storage_uri, MCP_RATE_LIMIT="2/minute")
    Wire(app, "ann").value("ping")
    Wire(app, "ann|another,token").value("ping")
    code, text = Wire(app, "ann").error("ping")
    assert code == "busy"
    assert 30 < int(text.split("Retry in ")[1].split()[0]) <= 60
    assert Wire(app, "bob").value("ping")


def test_a_sessions_stream_is_not_a_call():
    """Opening it, as stdio does on ``initialize``, leaves the rate for real calls."""
    app, _ = worker("memory://", MCP_RATE_LIMIT="1/minute")
    lines = (
        '{"jsonrpc":"2.0","id":1,"method":"initialize"}\n'
        '{"jsonrpc":"2.0","id":2,"method":"tools/list"}\n'
    )
    ran = app.test_cli_runner().invoke(args=["mcp", "stdio", "--user=a"], input=lines)
    assert '"id":2,"result"' in ran.stdout


def test_rate_limit_is_shared(redis):
    """Calls on any worker count against one rate."""
    apps = [worker(redis.uri, MCP_RATE_LIMIT="2/minute")[0] for _ in range(3)]
    calls = [Wire(app, "ann").call("ping") for app in apps]
    assert [bool(call.get("isError")) for call in calls] == [False, False, True]


@pytest.mark.parametrize(("key", "code"), [("job", "busy"), ("other", None)])
def test_workload_permits_are_shared(redis, key, code):
    """Workloads in different workers share a bucket if their keys are equal."""

    def port(key, handler):
        app, mcp = worker(redis.uri, MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1)
        opted_in = {"capabilities": ["run"]}
        mcp.tool("run", access=True, scopes=False, workload=opted_in)(handler)
        workload = Workload(
            envelope={},
            authorize=lambda request: Grant(None),
            bind=lambda grant, tool: Principal("robot"),
            concurrency_key=key,
        )
        return mcp.workload_port(app, workload)

    def call_meanwhile(args, ctx):
        return {"code": public_error_code(second.call_custom_tool("run", {}))}

    first, second = port("job", call_meanwhile), port(key, lambda args, ctx: "ok")
    assert first.call_custom_tool("run", {}).structured_content == {"code": code}


@pytest.mark.parametrize("rate", ["often", "0/minute", "10"])
def test_bad_rate(storage_uri, rate):
    """A rate that makes no sense fails at setup."""
    with pytest.raises(ConfigurationError, match="MCP_RATE_LIMIT"):
        worker(storage_uri, MCP_RATE_LIMIT=rate)


@pytest.mark.parametrize(
    "other", [{"MCP_NAME": "other"}, {"MCP_PUBLIC_URL": "https://other.example/mcp"}]
)
def test_apps_share_nothing(redis, other):
    """Apps with another name or URL on one Redis share neither counts nor flags."""
    app, mcp = worker(redis.uri, MCP_RATE_LIMIT="1/hour")
    Wire(app, "ann").value("ping")
    mcp.get_tool("ping").disable()
    neighbour, _ = worker(redis.uri, MCP_RATE_LIMIT="1/hour", **other)
    assert Wire(neighbour, "ann").value("ping")


def test_keys_are_versioned_and_expire(redis):
    """All keys have the versioned prefix, and only the tools' record lasts for ever."""
    app, mcp = worker(redis.uri, MCP_RATE_LIMIT="9/minute")
    mcp.resource("note://1", name="note", access=True, scopes=False)(lambda a, c: "")

    @mcp.tool(access=True, scopes=False)
    def lifetimes(args, ctx):
        with redis.client() as client:
            return {key: client.ttl(key) for key in client.keys()}

    mcp.get_tool("ping").disable()
    wire = Wire(app, "ann", version=LEGACY)
    wire.result("initialize", {"protocolVersion": LEGACY, "capabilities": {}})
    wire.headers["Mcp-Session-Id"] = wire.response.headers["Mcp-Session-Id"]
    wire.result("logging/setLevel", {"level": "error"})
    wire.result("resources/subscribe", {"uri": "note://1"})
    unasked = {"jsonrpc": "2.0", "id": "unasked", "result": {}}
    assert wire.http.post("/mcp", json=unasked, headers=wire.headers).status_code == 202
    keys = wire.value("lifetimes")
    assert len(keys) == 7 and sum(":instructions:" in key for key in keys) == 1
    assert all(key.startswith("questpie-mcp:v1:") for key in keys)
    assert [k.rpartition(":")[2] for k, ttl in keys.items() if ttl < 0] == ["tools"]


@pytest.mark.integration
def test_password_and_socket(tmp_path_factory, caplog):
    """A password and a Unix socket work, and a wrong password is ``busy``."""
    path = tmp_path_factory.mktemp("r") / "s"

    with redis_server("--requirepass", "p@ss/word", "--unixsocket", str(path)) as redis:
        for address in (
            f"redis://:{{}}@127.0.0.1:{redis.port}/3",
            f"unix://:{{}}@{path}",
        ):
            assert Wire(worker(address.format("p%40ss%2Fword"))[0]).value("ping")
            wire = Wire(worker(address.format("hunter2"))[0])
            assert wire.error("ping")[0] == "busy"

    assert "invalid username-password" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("address", "code"),
    [
        ("127.0.0.1:{port}?ssl_ca_certs={certificate}", None),
        ("127.0.0.1:{port}?ssl_cert_reqs=none", None),
        ("127.0.0.1:{port}", "busy"),
        ("localhost:{port}?ssl_ca_certs={certificate}", "busy"),
        ("localhost:{port}?ssl_ca_certs={certificate}&ssl_check_hostname=false", None),
    ],
)
def test_tls(tls_redis, address, code):
    """The certificate and its host name are checked, unless the URI turns that off."""
    app, _ = worker(f"rediss://{address.format(**tls_redis)}")
    assert public_error_code(Wire(app).call("ping")) == code


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """A Redis with a self-signed certificate for 127.0.0.1."""
    path = tmp_path_factory.mktemp("tls")
    certificate, key = path / "certificate.pem", path / "key.pem"
    subprocess.run(
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        " -subj /CN=redis -addext subjectAltName=IP:127.0.0.1".split()
        + ["-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )

    with reserve_port() as reservation:
        port = reservation.getsockname()[1]
        files = ["--tls-cert-file", certificate, "--tls-key-file", key]

        with redis_server("--tls-port", str(port), "--tls-auth-clients", "no", *files):
            yield {"port": port, "certificate": certificate}


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://:hunter2@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2/@localhost",
        "redis://:hunter2@localhost?colour=red",
    ],
)
def test_bad_uri(uri):
    """A bad URI fails at setup, and no traceback shows its password."""
    with pytest.raises(ConfigurationError, match="MCP_STORAGE_URI") as caught:
        worker(uri)

    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_starts_without_redis(redis):
    """Setting an app up connects to nothing."""
    redis.stop()
    app, _ = worker(redis.uri)
    redis.start()
    assert Wire(app).value("ping")


def test_closed_connection(redis):
    """A connection that Redis closed while it was idle costs no call."""
    wire = Wire(worker(redis.uri)[0])
    wire.value("ping")

    with redis.client() as operator:
        assert operator.client_kill_filter(_type="normal", skipme=True) >= 1

    assert wire.value("ping")


def test_connections_close_with_the_app(redis):
    """An app that is thrown away leaves no socket to be warned of."""
    Wire(worker(redis.uri, MCP_INLINE=True)[0]).value("ping")
    gc.collect()

    with redis.client() as operator:
        assert operator.info("clients")["connected_clients"] == 1


@pytest.mark.parametrize("scenario", ["fork", "fork_patched", "unpatched_gevent"])
def test_process_models(tmp_path, redis, scenario):
    """The store works after a fork, and for greenlets whether patched or not."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.store.processes", scenario, redis.uri, tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert (done.returncode, done.stdout) == (0, "heard note://1\n"), done.stderr
