"""Links on real servers, with curl, Chromium and clients that misbehave."""

import csv
import json
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import pytest
import sqlalchemy as sa

from flask_questpie_mcp.db import tables
from tests.support.servers import serve
from tests.support.waiting import PATIENCE, eventually
from tests.support.wire import Wire, headers_for, message

from .app import Invoice, Token, add_invoices, create_app, prepare, run, sha

pytestmark = pytest.mark.integration
ONE_CALL = {"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1}


def only(kind):
    return pytest.mark.parametrize("database_url", [kind], indirect=True)


def served(url, kind="gthread", **config):
    options = "".join(f", {key}={value!r}" for key, value in config.items())
    return serve(f"tests.files.app:create_app({str(url)!r}{options})", kind)


def call(server, name, arguments=None):
    """A tool's structured result, or ``None`` if it fails."""
    sent = message("tools/call", {"name": name, "arguments": arguments})
    own = {"Authorization": "Bearer ann", "Content-Type": "application/json"}
    request = Request(server.url, json.dumps(sent).encode(), headers_for(sent) | own)

    with urlopen(request, timeout=PATIENCE) as response:
        return json.load(response)["result"].get("structuredContent")


def curl(*arguments):
    if shutil.which("curl") is None:
        pytest.skip("Needs the program 'curl'.")

    command = [
        "curl",
        "-sS",
        "--fail-with-body",
        "--noproxy",
        "*",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, timeout=4 * PATIENCE)


@contextmanager
def begin(method, url, *headers):
    """Send a request's head, on a socket whose buffers a download overfills."""
    parts = urlsplit(url)

    with socket.socket() as connection:
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
        connection.connect(("127.0.0.1", parts.port))
        lines = [f"{method} {parts.path} HTTP/1.1", "Host: 127.0.0.1", *headers, "", ""]
        connection.sendall("\r\n".join(lines).encode())
        yield connection


def read_all(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def held(server):
    return json.loads(curl(f"{server.origin}/held").stdout)["connections"]


def test_any_worker_serves_a_link(app, database_url, tmp_path):
    """Each step is in another process than the last, with no Redis."""
    add_invoices(app, 12_000, "é")
    (path := tmp_path / "big.bin").write_bytes(content := bytes(range(256)) * 102_400)

    with served(database_url) as one, served(database_url, "sync") as other:

        def elsewhere(made):
            return made["url"].replace(one.origin, other.origin)

        text = curl(elsewhere(call(one, "invoices_export"))).stdout.decode("utf-8-sig")
        plain = run(
            app, sa.select(Invoice.id, Invoice.note, Invoice.total).order_by("id")
        )
        assert [*csv.reader(text.splitlines())][1:] == [[*map(str, r)] for r in plain]

        made = call(one, "mcp_upload", {"filename": "big.bin"})
        assert curl("-T", path, elsewhere(made)).returncode == 0
        got = call(one, "import_file", {"file": {"upload": made["upload"]}})
        assert got["sha"] == sha(content)

        path.write_bytes(content + b"!")
        made = call(one, "mcp_upload", {"filename": "big.bin"})
        assert b"MCP_MAX_UPLOAD_BYTES" in curl("-T", path, made["url"]).stdout


def test_racing_uploads_keep_to_the_quota(database_url):
    """No more is stored than four times the limit, whichever arrive together."""
    app = prepare(
        create_app(database_url, MCP_MAX_UPLOAD_BYTES=10, MCP_MAX_CONCURRENCY=16)
    )
    made = [Wire(app, "ann").value("mcp_upload", {"filename": "a"}) for _ in range(7)]

    def put(each):
        return (
            app.test_client()
            .put(each["url"], data=b"x" * 10, buffered=True)
            .status_code
        )

    with ThreadPoolExecutor(7) as pool:
        assert sorted(pool.map(put, made)) == [200] * 4 + [413] * 3

    assert len(run(app, sa.select(tables.upload_chunks.c.id))) == 4


@only("sqlite")
def test_a_client_that_stalls_is_dropped(app, database_url):
    """Reading or sending, it holds no connection, and its permit comes back."""
    add_invoices(app, 20_000, "x" * 100)

    with served(database_url, stall_seconds=1, **ONE_CALL) as server:
        made = call(server, "mcp_upload", {"filename": "a"})

        with begin("GET", call(server, "invoices_export")["url"]) as connection:
            assert b"200 OK" in connection.recv(20)
            assert held(server) == 0
            eventually(lambda: call(server, "invoices_list"))

        with begin("PUT", made["url"], "Content-Length: 9") as connection:
            connection.sendall(b"x")
            assert b"200 OK" not in read_all(connection)

        eventually(lambda: call(server, "invoices_list"))

        with begin("PUT", made["url"], "Transfer-Encoding: chunked") as connection:
            connection.sendall(b"1\r\nx\r\n")
            connection.shutdown(socket.SHUT_WR)
            assert b"did not arrive whole" in read_all(connection)

        assert run(app, tables.upload_chunks.select()) == []


@only("sqlite")
@pytest.mark.parametrize("kind", ["gthread", "gevent", "development"])
def test_a_revocation_breaks_off_the_download(app, database_url, kind):
    """The chunk that ends a whole body never comes."""
    add_invoices(app, 20_000, "x" * 100)

    with served(database_url, kind) as server:
        with begin("GET", call(server, "invoices_export")["url"]) as connection:
            assert b"chunked" in connection.recv(1000)
            run(app, sa.delete(Token))
            assert read_all(connection).endswith(b"Ask for a new link.\r\n\r\n")


@only("postgresql")
def test_losing_the_database_breaks_off_the_download(app, database_url):
    """As in a restart, every connection ends. Afterwards the link works again."""
    add_invoices(app, 20_000, "x" * 100)
    end_others = sa.text(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )

    with served(database_url, **ONE_CALL) as server:
        with begin("GET", url := call(server, "invoices_export")["url"]) as connection:
            assert b"chunked" in connection.recv(1000)
            run(app, end_others)
            assert read_all(connection).endswith(b"Ask for a new link.\r\n\r\n")

        assert curl(url).stdout.count(b"\r\n") == 20_001
        assert held(server) == 0


@only("sqlite")
def test_a_person_downloads_and_uploads(app, database_url, open_page, tmp_path):
    """The page refuses a file that is too large before it is sent."""
    add_invoices(app, 3)
    page = open_page(viewport={"width": 700, "height": 500})

    with served(database_url, MCP_MAX_UPLOAD_BYTES=1024) as server:
        page.set_content(f"<a href={call(server, 'invoices_export')['url']}>Get</a>")

        with page.expect_download() as started:
            page.click("a")

        assert started.value.suggested_filename == "invoices.csv"
        content = started.value.path().read_bytes()
        assert content.count(b"\r\n") == 4

        page.goto((made := call(server, "mcp_upload", {"filename": "a.csv"}))["url"])
        page.screenshot(path=tmp_path / "upload.png")
        file, field = (
            {"name": "é.csv", "mimeType": "text/csv"},
            page.get_by_label("File"),
        )
        field.set_input_files(file | {"buffer": b"x" * 1025})
        assert field.evaluate("e => e.validationMessage") == "This file is too large."
        field.set_input_files(file | {"buffer": content})
        page.get_by_role("button", name="Upload").click()
        page.get_by_text("The file has arrived.").wait_for()
        page.screenshot(path=tmp_path / "uploaded.png")
        got = call(server, "import_file", {"file": {"upload": made["upload"]}})
        assert got == {"name": "é.csv", "type": "text/csv", "sha": sha(content)}
