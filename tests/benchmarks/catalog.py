"""The first use and the catalog of an app with many models, under shared tools."""

import argparse
import json
import sys
import time

import sqlalchemy as sa
from sqlalchemy.orm import (
    DeclarativeBase,
    configure_mappers,
    relationship,
    sessionmaker,
)

from flask_questpie_mcp import authenticated
from flask_questpie_mcp.release import OPERATIONS
from tests.support.apps import make_app

from .scaling import request

MAX_CATALOG_BYTES = 10_000
MAX_FIRST_USE_SECONDS = 2


def large_app(count):
    """Each model has twelve columns, a rule of its own, and a parent."""

    class Base(DeclarativeBase):
        pass

    engine = sa.create_engine(
        "sqlite://", poolclass=sa.StaticPool, connect_args={"check_same_thread": False}
    )
    names = [f"model{number}" for number in range(count)]
    app, mcp = make_app(
        db_session=sessionmaker(engine),
        MCP_COLLECTIONS=dict.fromkeys(names, OPERATIONS["collections"]),
        MCP_SHARED_TOOLS=True,
        MCP_BATCH_WRITES=True,
        MCP_PUBLIC_URL="http://localhost/mcp",
    )
    models = []

    for number, name in enumerate(names):
        parent = names[number - 1]
        types = [sa.String(40), sa.Integer, sa.DateTime, sa.Numeric(8, 2), sa.Boolean]
        columns = {f"field{n}": sa.Column(each) for n, each in enumerate(types * 2)}
        columns["parent_id"] = sa.Column(sa.ForeignKey(f"{parent}.id"))
        own = {"__tablename__": name, "id": sa.Column(sa.Integer, primary_key=True)}
        models.append(
            type(name, (Base,), own | columns | {"parent": relationship(parent)})
        )
        mcp.collection(
            name,
            models[-1],
            fields=["id", *columns],
            writable=list(columns),
            relations={"parent": parent},
            access=lambda ctx: authenticated(ctx) and {"field0": ctx.principal.id},
        )

    configure_mappers()  # The app's own first query would do this.
    models[-1].__table__.create(engine)
    return app, names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=300)
    app, names = large_app(parser.parse_args().models)
    requests = {
        "first tools/list": request(app),
        "tools/list": request(app),
        "the index": request(app, "collections_describe", {}),
        "one description": request(app, "collections_describe", {"names": names[-1:]}),
        "collections_list": request(app, "collections_list", {"collection": names[-1]}),
    }
    figures = []

    for label, send in requests.items():
        start = time.process_time()
        body = send()
        figures.append((time.process_time() - start, len(body)))
        assert not json.loads(body)["result"].get("isError"), body
        print(
            f"{label:<18}{figures[-1][0] * 1000:>8.1f} ms of CPU{len(body):>9,} bytes"
        )

    seconds, size = figures[0]
    return seconds > MAX_FIRST_USE_SECONDS or size >= MAX_CATALOG_BYTES


if __name__ == "__main__":
    sys.exit(main())
