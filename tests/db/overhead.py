"""Prints how many Python calls SQL makes, before and after the extension is set up."""

import json
import sys

import sqlalchemy as sa
from flask import Flask
from sqlalchemy.orm import Session, sessionmaker

from flask_questpie_mcp import Principal, QuestpieMCP

engine = sa.create_engine(sys.argv[1])
statement = sa.select(sa.literal(1))


def count_calls(function):
    function()
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")


def transaction():
    with engine.begin() as connection:
        connection.execute(statement).all()


def session():
    with Session(engine) as session:
        session.execute(statement).all()


def measure():
    with engine.connect() as connection:
        return {
            "statement": count_calls(lambda: connection.execute(statement).all()),
            "driver SQL": count_calls(lambda: connection.exec_driver_sql("SELECT 1")),
            "transaction": count_calls(transaction),
            "session": count_calls(session),
        }


before = measure()
app = Flask(__name__)
mcp = QuestpieMCP(app, db_session=sessionmaker(engine))


@mcp.tool(access=True, scopes=False)
def query(args, ctx):
    return ctx.db_session.scalar(statement)


assert not mcp.test_client(app, Principal("ann")).call_tool("query").is_error
print(json.dumps([before, measure()]))
