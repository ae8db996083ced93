import io
import random
import tracemalloc

import pytest
import sqlalchemy as sa

from flask_questpie_mcp.db import tables
from tests.support.wire import Wire

from .app import Token, run, sha
from .test_arguments import KINDS, serve


def start(app, filename="a.csv"):
    made = Wire(app, "ann").value("mcp_upload", {"filename": filename})
    return {"file": {"upload": made["upload"]}}, made["url"]


def put(app, url, data=None, **options):
    return app.test_client().put(url, data=data, buffered=True, **options)


def test_a_csv_reaches_the_view_byte_for_byte(app):
    """It is stored encrypted, and its link neither serves nor replaces it."""
    content = "".join(f'{n};"é\r\n";--\n' for n in range(5000)).encode("cp1252")
    arguments, url = start(app)
    assert "has not arrived" in Wire(app, "ann").error("import_file", arguments)[1]
    assert put(app, url, content).status_code == 200
    assert put(app, url, b"other").status_code == 409
    assert app.test_client().get(url, buffered=True).status_code == 409
    assert Wire(app, "ann").value("import_file", arguments) == {
        "name": "a.csv",
        "type": "text/csv",
        "sha": sha(content),
    }
    chunks = run(app, sa.select(tables.upload_chunks.c.data))
    assert len(chunks) == 2 and not any(b";--" in bytes(data) for [data] in chunks)


@pytest.mark.parametrize("kind", KINDS)
def test_every_file_argument_takes_an_upload(kind, tmp_path):
    """Its schema says so, in an app with no database of its own too."""
    config = {"MCP_UPLOADS": True, "MCP_PUBLIC_URL": "http://localhost/mcp"}
    wire = Wire(app := serve(kind, str(tmp_path), **config), "ann")
    assert (
        "upload"
        in wire.tools()["view"]["inputSchema"]["properties"]["file"]["properties"]
    )
    arguments, url = start(app)
    put(app, url, b"\xff\r\n")
    got = wire.value("view", arguments | {"year": 1})
    assert got["file"] == ["a.csv", "text/csv", "\xff\r\n"]


def test_reading_an_upload_is_no_commit(tmp_path):
    """In an app with no database, a call that then fails has stored nothing."""
    config = {"MCP_UPLOADS": True, "MCP_PUBLIC_URL": "http://localhost/mcp"}
    app = serve("wtforms", str(tmp_path), **config)
    arguments, url = start(app)
    put(app, url, b"x")
    code, text = Wire(app, "ann").error("view", arguments | {"year": "soon"})
    assert code == "invalid_input" and "committed" not in text


def test_a_large_upload_is_never_whole_in_memory(make, tmp_path):
    """From the PUT to the view, Python's peak is a small part of 25 MiB."""
    content = random.Random(0).randbytes(1 << 20) * 25
    (path := tmp_path / "big").write_bytes(content)
    arguments, url = start(app := make())
    tracemalloc.start()

    try:
        with path.open("rb") as file:
            assert put(app, url, input_stream=file).status_code == 200

        got = Wire(app, "ann").value("import_file", arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (got["sha"], peak < 6 << 20) == (sha(content), True)


@pytest.mark.parametrize(
    "change",
    [
        sa.update(Token).values(user="bob"),
        sa.update(Token).values(client="other"),
        sa.update(Token).values(tenant="other"),
        tables.uploads.update().values(expires_at=1),
        tables.uploads.update().values(version=tables.VERSION + 1),
        tables.upload_chunks.delete(),
    ],
)
def test_an_upload_is_only_its_callers_for_an_hour(make, change):
    """To anyone else, and afterwards, it is unknown."""
    arguments, url = start(app := make())
    put(app, url, b"x")
    run(app, change)
    assert (
        "unknown, or has expired" in Wire(app, "ann").error("import_file", arguments)[1]
    )


def test_limits(make):
    """A file and a caller's total are limited, whether or not a length is stated."""
    app = make(MCP_MAX_UPLOAD_BYTES=10)
    unstated = {"environ_overrides": {"CONTENT_LENGTH": "", "wsgi.input_terminated": 1}}
    _, url = start(app)

    for options in ({}, unstated):
        response = put(app, url, b"x" * 11, **options)
        assert (response.status_code, "limit of 10 bytes" in response.text) == (
            413,
            True,
        )

    assert [put(app, start(app)[1], b"x" * 10).status_code for _ in range(4)] == [
        200
    ] * 4

    for options in ({}, unstated):
        assert "40 bytes together" in put(app, url, b"x", **options).text

    assert len(run(app, tables.upload_chunks.select())) == 4


@pytest.mark.parametrize("terminated", [{}, {"wsgi.input_terminated": True}])
def test_a_broken_upload_leaves_nothing(make, terminated):
    """Its link can be used again."""
    arguments, url = start(app := make(MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1))
    short = {"CONTENT_LENGTH": "9"} | terminated
    assert "did not arrive whole" in put(app, url, b"x", environ_overrides=short).text
    assert "has not arrived" in Wire(app, "ann").error("import_file", arguments)[1]
    assert put(app, url, b"y").status_code == 200
    assert Wire(app, "ann").value("import_file", arguments)["sha"] == sha(b"y")


def test_a_revocation_while_it_arrives_keeps_nothing(make):
    """The caller is checked again before the file is stored."""
    _, url = start(app := make())

    class Body(io.BytesIO):
        def readinto(self, buffer):
            assert app.engine.pool.checkedout() == 0
            run(app, sa.delete(Token))
            return super().readinto(buffer)

    assert put(app, url, input_stream=Body(b"x")).status_code == 403
    assert run(app, tables.upload_chunks.select()) == []


def test_a_form_gives_the_picked_files_name(make):
    """The page shows the agent's name as text, and any other POST is refused."""
    arguments, url = start(app := make(), "<b>.csv")
    client = app.test_client()
    page = client.get(url, headers={"Accept": "text/html"}, buffered=True)
    assert "&lt;b&gt;.csv" in page.text
    assert "with PUT" in client.post(url, data="a=1", buffered=True).text
    form = {"content_type": "multipart/form-data", "buffered": True}
    assert "Choose one file" in client.post(url, data={"a": "1"}, **form).text
    client.post(url, data={"file": (io.BytesIO(b"x"), "é.png")}, **form)
    got = Wire(app, "ann").value("import_file", arguments)
    assert got == {"name": "é.png", "type": "image/png", "sha": sha(b"x")}


def test_the_tool_is_for_callers_who_can_use_a_file(make):
    """Without it, a file argument doesn't mention uploads."""
    routes = {
        "import_file": {"operations": {"execute": lambda c: c.principal.id == "ann"}}
    }
    app = make(MCP_ROUTES=routes)
    assert "mcp_upload" in Wire(app, "ann").tools()
    assert "mcp_upload" not in Wire(app, "bob").tools()
    assert "upload" not in str(Wire(serve("signature"), "ann").tools())


@pytest.mark.parametrize("size", [70_000, 3_000_000])
def test_a_large_argument_names_the_upload(make, size):
    """So does a message that is too large to be read at all."""
    file = {"filename": "a.csv", "text": "x" * size}
    code, text = Wire(make(), "ann").error("import_file", {"file": file})
    assert (code, "mcp_upload" in text) == ("input_too_large", True)
