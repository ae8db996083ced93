"""What writes cost, beside the Flask view that one would write by hand.

    tests/benchmarks/run writes [--rows 500] [--turns 15]

The model has a foreign key and a validator, and both of its tables have a row rule. The
views check the same things for all their rows at once, and write through the ORM. Each
figure is this process's CPU time for a whole request to the WSGI app. The tool and the
view take turns, and the ratio is the median of the turns' ratios.

Exits with 1 if a job misses its target, or takes over 20 statements more than its view.
"""

import argparse
import gc
import json
import sys
import time
from functools import partial
from itertools import count
from statistics import median, quantiles

import sqlalchemy as sa
from flask import abort, g, request
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, validates
from werkzeug.test import EnvironBuilder, run_wsgi_app

from tests.collections.batching import WRITE, create
from tests.collections.site import Site

from .paging import empty_database

PROJECTS = 50
FIELDS = ["id", "title", "points", "project_id", "owner"]


class Base(DeclarativeBase):
    pass


class Project(Base):
    __tablename__ = "projects"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(sa.String(20))


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(sa.String(80))
    points: Mapped[int]
    project_id: Mapped[int] = mapped_column(sa.ForeignKey("projects.id"))
    owner: Mapped[str] = mapped_column(sa.String(20))

    @validates("points")
    def check_points(self, key, points):
        assert points >= 0
        return points


def serve(site):
    mcp = site.serve(
        ["tasks"],
        MCP_BATCH_WRITES=True,
        MCP_MAX_WRITE_ROWS=10_000,
        MCP_MAX_INPUT_BYTES=1 << 20,
        MCP_MAX_VALUE_NODES=100_000,
    )

    def own(ctx):
        return {"owner": ctx.principal.id}

    mcp.collection("projects", Project, fields=["id"], access={"read": own})
    mcp.collection(
        "tasks", Task, fields=FIELDS, writable=FIELDS[1:4], assign=own, access=own
    )
    add_views(site.app, site.sessions)


def add_views(app, sessions):
    def view(function):
        def run():
            g.user = request.headers["Authorization"].removeprefix("Bearer ")

            with sessions.begin() as session:
                return function(session, request.get_json())

        app.post(f"/{function.__name__}", endpoint=function.__name__)(run)

    def added(session, items):
        wanted = {int(item["project_id"]) for item in items}
        own = sa.select(Project.id).filter_by(owner=g.user)

        if set(session.scalars(own.where(Project.id.in_(wanted)))) != wanted:
            abort(422)

        tasks = [Task(**item, owner=g.user) for item in items]
        session.add_all(tasks)
        session.flush()
        return tasks

    def changed(session, condition, data):
        own = sa.select(Task).filter_by(owner=g.user).with_for_update()
        tasks = session.scalars(own.where(condition)).all()

        for task in tasks:
            task.points = int(data["points"])

        return tasks

    def shown(tasks):
        return {name: getattr(tasks[0], name) for name in FIELDS}

    @view
    def create_many(session, items):
        return [{"id": task.id} for task in added(session, items)]

    @view
    def update_many(session, given):
        return {"count": len(changed(session, Task.id <= given["to"], given["data"]))}

    @view
    def create_one(session, given):
        return shown(added(session, [given["data"]]))

    @view
    def update_one(session, given):
        return shown(changed(session, Task.id == given["id"], given["data"]))


def jobs(rows):
    """Give each job's target and repeats, and a function that makes its requests."""
    items = [
        {"title": f"Task {n}", "points": n, "project_id": 1 + n % PROJECTS}
        for n in range(rows)
    ]
    points = count(rows)

    def change(**more):
        return {"data": {"points": next(points)}, **more}

    def create_many():
        steps = [create("tasks", **item) for item in items]
        return WRITE, {"steps": steps}, "create_many", items

    def update_many():
        step = change(where={"id": {"lte": rows}}, expected_count=rows)
        step |= {"collection": "tasks", "operation": "update"}
        return WRITE, {"steps": [step]}, "update_many", change(to=rows)

    def create_one():
        return "tasks_create", {"data": items[0]}, "create_one", {"data": items[0]}

    def update_one():
        return "tasks_update", change(id=1), "update_one", change(id=1)

    return {
        f"create {rows}": (4, 1, create_many),
        f"update {rows}": (4, 1, update_many),
        "create 1": (2, 20, create_one),
        "update 1": (2, 20, update_one),
    }


def requests(tool, arguments, view, given):
    """Build both requests, so that the client's work is not measured."""
    revision, prefix = "2026-07-28", "io.modelcontextprotocol/"
    meta = {f"{prefix}protocolVersion": revision, f"{prefix}clientCapabilities": {}}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {
        "Authorization": "Bearer 1",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": revision,
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool,
    }
    post = partial(EnvironBuilder, method="POST", headers=headers)
    both = post("/mcp", json=message), post(f"/{view}", json=given)
    return [each.get_environ() for each in both]


def cpu_ms(app, environs):
    """The mean CPU time of these requests, which must all succeed."""
    began = time.process_time()
    replies = [run_wsgi_app(app, environ, buffered=True) for environ in environs]
    spent = time.process_time() - began

    for body, status, _ in replies:
        reply = json.loads(b"".join(body))
        assert status == "200 OK" and "isError': True" not in str(reply), reply

    return spent * 1000 / len(environs)


def measure(site, repeats, make, turns):
    """Return the times of each turn and the statement counts, the tool's first."""
    times, counts = [], []

    for environ in (*requests(*make()), *requests(*make())):
        with site.statements() as seen:
            cpu_ms(site.app, [environ])

        counts.append(len(seen))

    for _ in range(turns):
        gc.collect()
        sides = zip(*(requests(*make()) for _ in range(repeats)), strict=True)
        times.append([cpu_ms(site.app, environs) for environs in sides])

    return times, counts[2:]


def run(kind, rows, turns):
    """Print a line for each job, and give whether all met their targets."""
    passed = True

    with empty_database(kind) as url:
        site = Site(url)
        site.create(Base, *(Project(owner="1") for _ in range(PROJECTS)))
        serve(site)

        for name, (target, repeats, make) in jobs(rows).items():
            times, (ours, theirs) = measure(site, repeats, make, turns)
            tool, view = map(median, zip(*times, strict=True))
            low, ratio, high = quantiles(a / b for a, b in times)
            passed &= (met := ratio <= target and ours <= theirs + 20)
            print(
                f"{kind:<12}{name:<12}{tool:8.2f}{view:9.2f}{ratio:7.2f}"
                f" ({low:.2f}-{high:.2f}){ours:7},{theirs:5}{target:7}",
                "met" if met else "missed",
                flush=True,
            )

        site.engine.dispose()

    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--only", nargs="+", default=["sqlite", "postgresql"])
    options = parser.parse_args()
    print(f"{'':24} tool ms  view ms  ratio (quartiles)   statements target")
    return all([run(kind, options.rows, options.turns) for kind in options.only])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
