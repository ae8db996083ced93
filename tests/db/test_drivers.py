"""psycopg2 blocks a gevent worker unless it has a wait callback."""

import json
import subprocess
import sys

from psycopg2.extensions import set_wait_callback
from psycopg2.extras import wait_select
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from tests.cli.running import invoke, only
from tests.support.apps import make_app
from tests.support.servers import ROOT
from tests.support.wire import Wire


def create_app():
    """The engine never connects."""
    return make_app(db_session=sessionmaker(create_engine("postgresql+psycopg2://")))[0]


def test_warning_on_gevent():
    command = [sys.executable, "-m", "gevent.monkey", "--module", "flask"]
    command += ["--app", __name__, "mcp", "check", "--json"]
    findings = json.loads(subprocess.check_output(command, cwd=ROOT))["findings"]
    finding = only(findings, "driver")
    assert finding["level"] == "warning" and "psycogreen" in finding["fix"]


def test_logged_on_gevent(monkeypatch, caplog):
    monkeypatch.setattr("flask_questpie_mcp.server.endpoint.is_patched", lambda: True)
    Wire(create_app()).tools()
    assert "psycogreen" in caplog.text


def test_only_a_note_on_threads():
    ran = invoke(create_app(), "check", "--strict")
    assert ran.code == 0 and "psycogreen" in ran.out


def test_no_finding_with_a_wait_callback():
    set_wait_callback(wait_select)

    try:
        assert invoke(create_app(), "check", "--json").json["findings"] == []
    finally:
        set_wait_callback(None)
