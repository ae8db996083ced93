import csv
import io
import json
from decimal import Decimal

import pytest
import sqlalchemy as sa
from flask import request

from flask_questpie_mcp import ConfigurationError, Principal
from flask_questpie_mcp.db import tables
from flask_questpie_mcp.files import exports
from tests.support.wire import Wire

from .app import Invoice, Token, add_invoices, run

pytestmark = pytest.mark.usefixtures("small_pages")


def link(app, token="ann", **arguments):
    return Wire(app, token).value("invoices_export", arguments)["url"]


def fetch(app, url):
    return app.test_client().get(url, buffered=True)


def rows_of(response):
    assert response.status_code == 200, response.text
    return list(csv.reader(io.StringIO(response.data.decode("utf-8-sig"), newline="")))


def records(app):
    columns = tables.audit.c
    found = sa.select(columns.tool, columns.principal_id, columns.outcome)
    return sorted(run(app, found))


@pytest.mark.parametrize("sort", ["id", "-total", "note"])
def test_export_equals_the_listing(app, sort):
    """Across pages, ties, nulls and long sort values, each own row comes once."""
    notes = ["é", None, "x" * 3000, "b"]
    rows = [
        {"id": n, "owner": "bob" if n % 5 else "ann", "note": notes[n % 4]}
        | {"total": None if n % 3 else n % 2}
        for n in range(1, 101)
    ]
    run(app, sa.insert(Invoice), rows)
    arguments = {"sort": [sort], "where": {"id": {"gt": 5}}}
    listed = Wire(app, "ann").value("invoices_list", arguments | {"limit": 99})["docs"]
    lines = fetch(app, link(app, format="jsonl", **arguments)).text.splitlines()
    assert [*map(json.loads, lines)] == listed
    assert sorted(each["id"] for each in listed) == [*range(10, 101, 5)]


def test_result_and_headers(make):
    """The tool gives a resource link, which any client downloads as an attachment."""
    result = Wire(app := make(), "ann").call("invoices_export", {"columns": ["id"]})
    url = result["structuredContent"]["url"]
    assert result["structuredContent"].keys() == {"url", "expiresAt"}
    assert {"type": "resource_link", "uri": url, "name": "invoices.csv"} in result[
        "content"
    ]
    response = fetch(app, url)
    assert rows_of(response) == [["id"]]
    assert (
        response.headers["Content-Disposition"] == "attachment; filename=invoices.csv"
    )
    assert response.headers["Cache-Control"] == "no-store"


def test_csv_is_safe_for_a_spreadsheet(make):
    """Text is quoted and never a formula, while numbers and NULL stay as they are."""
    notes = ['é "a"\r\nb;=1', "=1+1", " @x", "-2", "\tx", "", None]
    rows = [{"note": note, "total": Decimal("-1.5")} for note in notes]
    run(app := make(), sa.insert(Invoice), rows)
    assert fetch(app, link(app, columns=["note", "total"])).data.decode() == (
        '\ufeff"note","total"\r\n"é ""a""\r\nb;=1",-1.50\r\n"\'=1+1",-1.50\r\n'
        '"\' @x",-1.50\r\n"\'-2",-1.50\r\n"\'\tx",-1.50\r\n"",-1.50\r\n,-1.50\r\n'
    )
    assert len(rows_of(fetch(app, link(app, columns=["note"])))[-1]) == 1


def test_a_spreadsheet_loses_no_digit_of_a_code(make):
    """It would read a postal code or a long account number as a number."""
    notes = ["00123", "1" * 16, "123", "0 a"]
    run(app := make(), sa.insert(Invoice), [{"note": note} for note in notes])
    [*cells] = zip(*rows_of(fetch(app, link(app, columns=["note"]))), strict=True)
    assert cells == [("note", "'00123", "'" + "1" * 16, "123", "0 a")]


def test_long_values_shrink_the_page(make, monkeypatch):
    """A page that would be too large is read in smaller ones, down to one row."""
    monkeypatch.setattr(exports, "_PAGE_BYTES", 1000)
    add_invoices(app := make(), 9, "x" * 600)
    assert [row[1] for row in rows_of(fetch(app, link(app)))[1:]] == ["x" * 600] * 9
    monkeypatch.setattr(exports, "_PAGE_BYTES", 500)
    assert "One record is over 500 bytes" in fetch(app, link(app)).text


@pytest.mark.parametrize(
    ("scopes", "is_listed"),
    [
        ("collections:read", False),
        ("collections:read collections:export", False),
        ("collections:invoices:export", False),
        ("collections:read collections:invoices:export", True),
    ],
)
def test_scopes(make, scopes, is_listed):
    """It needs its own scope, and those of ``list``."""
    run(app := make(), sa.update(Token).values(scopes=scopes))
    assert ("invoices_export" in Wire(app, "ann").tools()) == is_listed


def test_bad_arguments_fail_the_call(make):
    """The agent learns of a mistake at once, and not from the download."""
    add_invoices(app := make(MCP_MAX_EXPORT_ROWS=5), 6)
    wire = Wire(app, "ann")
    assert "csv, jsonl" in wire.error("invoices_export", {"format": "xlsx"})[1]
    assert wire.error("invoices_export", {"columns": ["owner"]})[0] == "invalid_input"
    assert "MCP_MAX_EXPORT_ROWS" in wire.error("invoices_export")[1]
    assert len(rows_of(fetch(app, link(app, where={"id": {"lt": 6}})))) == 6


@pytest.mark.parametrize("shared", [False, True])
def test_a_large_listing_names_the_export(make, shared):
    """It does so only to a caller who may use it."""
    add_invoices(
        app := make(MCP_MAX_OUTPUT_BYTES=2000, MCP_SHARED_TOOLS=shared), 3, "x" * 900
    )
    name, given = (
        ("collections", {"collection": "invoices"}) if shared else ("invoices", {})
    )
    wire = Wire(app, "ann")
    assert f"call {name}_export" in wire.error(f"{name}_list", given)[1]
    assert len(rows_of(fetch(app, wire.value(f"{name}_export", given)["url"]))) == 4
    run(app, sa.update(Token).values(scopes="collections:read"))
    assert "export" not in wire.error(f"{name}_list", given)[1]


CHANGES = {
    "revoked": sa.delete(Token),
    "narrowed": sa.update(Token).values(scopes="collections:read"),
    "another user's": sa.update(Token).values(user="bob"),
    "another tenant's": sa.update(Token).values(tenant="acme"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_access_is_checked_when_a_link_is_used(make, change):
    """A link stops working with the token that asked for it."""
    url = link(app := make())
    run(app, CHANGES[change])
    response = fetch(app, url)
    assert (response.status_code, "no longer has access" in response.text) == (
        403,
        True,
    )


@pytest.mark.parametrize(
    "change", [CHANGES["revoked"], sa.update(Token).values(client="hides total")]
)
def test_a_failure_part_way_does_not_look_whole(make, change):
    """The last line says so, the connection is broken off, and the audit shows it."""
    add_invoices(app := make(MCP_AUDIT=True, MCP_MAX_CONCURRENCY_PER_PRINCIPAL=1), 9)

    with app.test_client().get(link(app)) as response:
        assert next(response.response).count(b"\n") == 5
        run(app, change)
        assert next(response.response).startswith(b"INCOMPLETE FILE.")

        with pytest.raises(ConnectionAbortedError):
            next(response.response)

    assert records(app) == [
        ("invoices_export", "ann", "access_denied"),
        ("invoices_export", "ann", "ok"),
    ]
    run(app, sa.insert(Token).values(id="new", user="ann"))
    assert link(app, "new")


def test_a_download_is_one_call(make):
    """It holds a permit and no connection, counts once, and frees all if abandoned."""
    config = {"MCP_MAX_CONCURRENCY_PER_PRINCIPAL": 1, "MCP_RATE_LIMIT": "4/hour"}
    add_invoices(app := make(MCP_AUDIT=True, **config), 30)
    url = link(app)

    with app.test_client().get(url):
        assert app.engine.pool.checkedout() == 0
        assert fetch(app, url).status_code == 429

    assert len(rows_of(fetch(app, url))) == 31
    assert "MCP_RATE_LIMIT" in fetch(app, url).text
    assert [outcome for *_, outcome in records(app)] == ["cancelled", "ok", "ok"]


def test_a_link_is_a_secret_that_expires(make):
    """The database has none of it, and another app or a later request gets a 404."""
    url = link(app := make(), search="needle")
    stored = str(run(app, tables.links.select()))
    assert not any(each in stored for each in (url[-43:], "needle", "Bearer"))
    assert app.test_client().put(url).status_code == 405

    for change in (
        {"app_key": "other"},
        {"expires_at": tables.now() - 1},
        {"version": tables.VERSION + 1},
    ):
        url = link(app)
        run(app, tables.links.update().values(change))
        response = fetch(app, url)
        assert (response.status_code, "expired" in response.text) == (404, True)


def test_the_apps_hooks_see_the_first_request(make):
    """Nothing of the request that uses the link reaches them."""
    app, seen = make(), []
    app.before_request(lambda: seen.append(request.headers.get("X-Org")))
    wire = Wire(app, "ann")
    wire.headers["X-Org"] = "first"
    url = wire.value("invoices_export")["url"]
    app.test_client().get(url, headers={"X-Org": "second"}, buffered=True)
    assert seen == ["first", "first"]


def test_a_link_is_at_its_tenants_url(make):
    """It works only there, and only while its user is in the tenant."""
    path = "/o/<tenant>/mcp"
    app, tenants = (
        make(MCP_PUBLIC_URL=f"http://localhost{path}", MCP_URL_PATH=path),
        {"a": "A"},
    )
    app.mcp.tenant_loader(lambda user: tenants)
    client = app.mcp.test_client(app, Principal("ann", tenant="a"))
    url = client.call_tool("invoices_export").structured_content["url"]
    assert url.startswith("http://localhost/o/a/mcp/files/")
    assert fetch(app, url).status_code == 200
    assert fetch(app, url.replace("/o/a/", "/o/b/")).status_code == 404
    tenants.clear()
    assert fetch(app, url).status_code == 403


@pytest.mark.parametrize("key", ["SECRET_KEY", "MCP_PUBLIC_URL"])
def test_links_need_their_config(make, key):
    """The error names the tool and the keys."""
    app = make(**{key: None})

    with pytest.raises(
        ConfigurationError, match=f"'invoices_export' makes links.*{key}"
    ):
        app.mcp.scopes(app)
