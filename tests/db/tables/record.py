"""Write ``format_1.json`` by running ``site.py`` on the last release of format 1.

From the repository's root:

    release=$(mktemp -d)
    git archive 32fa512 flask_questpie_mcp | tar -x -C "$release"
    PYTHONPATH="$release:." python tests/db/tables/record.py

Run it only to record something more. Never record a later version over that file.
"""

import json
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

from flask_questpie_mcp.db.tables import VERSION
from tests.cli.running import invoke
from tests.db.tables import site
from tests.signin.flows import Browser
from tests.support.databases import KINDS

RECORDED = Path(__file__).with_name("format_1.json")


def schema(metadata, kind):
    """The statements with which a database of this kind gets the tables."""
    statements = []

    def add(ddl):
        statements.append(" ".join(str(ddl.compile(dialect=engine.dialect)).split()))

    engine = sa.create_mock_engine(f"{kind}://", lambda ddl, *rest: add(ddl))
    metadata.create_all(engine, checkfirst=False)
    return statements


def use(app):
    """Leave rows of each kind, and return what the clients hold."""
    client, tokens = site.connect(app)
    options = ("--user", "ann", "--name", "Script", "--scope", "collections:read")
    site.value(client, tokens, "collections_write", site.BATCH)
    client.call(tokens, "notes_create", {"data": 1})
    ended, waiting = (site.value(client, tokens, "report")["taskId"] for _ in range(2))
    site.run_task(app, ended)
    return {
        "client_id": client.id,
        "tokens": tokens,
        "code": client.code(Browser(app).log_in()),
        "personal": invoke(app, "token", "create", *options).out.strip(),
        "ended_task": ended,
        "waiting_task": waiting,
        "audit": invoke(app, "audit", "--json").json,
    }


def main():
    if VERSION != 1:
        raise SystemExit(f"This is the working copy, not the release.\n\n{__doc__}")

    with tempfile.TemporaryDirectory() as folder:
        app = site.create_site(f"sqlite:///{folder}/site")
        site.create_own_tables(app)
        invoke(app, "init-db")
        recorded, metadata = use(app), app.mcp.metadata

        with app.app_context(), app.db.engine.connect() as connection:
            recorded["rows"] = {
                name: [row._asdict() for row in connection.execute(table.select())]
                for name, table in metadata.tables.items()
            }

    recorded["schema"] = {kind: schema(metadata, kind) for kind in KINDS}
    recorded["time"] = time.time()
    RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
