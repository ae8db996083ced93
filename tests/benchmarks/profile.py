"""Which library a request's time is spent in, by sampling the server under load.

Time in the standard library, in C or in the kernel counts for the library that called.
"""

import argparse
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from .jobs import JOBS, make_database
from .rates import measure
from .speed import running

NAMES = ["floor", "questpie", "django-mcpz"]
PARTS = {
    "gunicorn and gevent": ["gunicorn", "gevent"],
    "Flask or Django": ["flask", "werkzeug", "blinker", "django"],
    "SQLAlchemy or Django's ORM": ["sqlalchemy", "flask_sqlalchemy", "django.db"],
    "marshmallow": ["marshmallow"],
    "the MCP library": ["flask_questpie_mcp", "django_mcpz"],
    "the app": ["tests"],
}
_PART_OF = {package: part for part, names in PARTS.items() for package in names}


def part_of(sample):
    for module in sample.split():
        path = module.split(".")

        if part := _PART_OF.get(".".join(path[:2])) or _PART_OF.get(path[0]):
            return part

    return _PART_OF["gunicorn"]


def report(job, rates, folder):
    columns = []

    for name in NAMES:
        counts = Counter(map(part_of, (folder / name).read_text().splitlines()))
        each = 1e6 / rates[name] / counts.total()
        columns.append([counts[part] * each for part in PARTS])

    print(f"\n{job + ', µs':28}" + "".join(f"{name:>13}" for name in NAMES))

    for part, *times in zip(PARTS, *columns, strict=True):
        print(f"{part:28}" + "".join(f"{time:13.0f}" for time in times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--turns", type=int, default=200)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database, contenders = folder / "posts.sqlite", []
        make_database(database)

        for name in NAMES:
            (folder / name).touch()
            server = running(name, database, BENCHMARK_SAMPLES=str(folder / name))
            contenders.append(stack.enter_context(server))

        for job in options.jobs:
            for name in NAMES:
                (folder / name).write_text("")

            report(job, measure(contenders, JOBS[job], options.turns), folder)


if __name__ == "__main__":
    main()
