"""The deadline may interrupt the query that looks a token up."""

import sqlalchemy as sa

from tests.support.apps import make_app
from tests.support.wire import Wire

ENDLESS = """
    WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n
"""


def test_is_a_timeout_and_no_crash(tmp_path, caplog):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/a.sqlite", poolclass=sa.NullPool)
    app, mcp = make_app(MCP_TIMEOUT_MS=100, MCP_INLINE=True)
    mcp.tool("t", access=True, scopes=False)(lambda args, ctx: {})

    @mcp.token_loader
    def load_token(token):
        with engine.connect() as connection:
            connection.execute(sa.text(ENDLESS))

    assert Wire(app, "ann").error("t")[0] == "timeout"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
