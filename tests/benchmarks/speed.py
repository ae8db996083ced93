"""Requests per second of server CPU, beside the peers and a bare Flask view.

Each contender is one worker on one core, and the client has another. They are compared
within each round, so that a machine's drift cancels out. Each round starts new servers,
because two processes of the same code can differ by a tenth for as long as they run.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles

from tests.support.databases import postgresql
from tests.support.servers import ROOT

from .contenders import signed_in
from .jobs import JOBS, PAGE, POSTS, make_database
from .rates import measure

_SQL = {"BENCHMARK_RULE": "sql"}
#: The app, the server and the environment of each contender.
CONTENDERS = {
    "floor": ("floor:app", "gevent", {}),
    "questpie": ("questpie:app", "gevent", {}),
    "questpie-sql": ("questpie:app", "gevent", _SQL),
    "questpie-inline": ("questpie:app", "gevent", {"BENCHMARK_INLINE": "1"}),
    "baseline": ("questpie:app", "gevent", _SQL),
    "django-mcpz": ("mcpz:app", "gevent", {}),
    "sdk": ("sdk:app", "uvicorn", {}),
    "fastmcp": ("fast:app", "uvicorn", {}),
    "questpie-granian": ("questpie:app", "granian", {}),
    "questpie-c-parser": ("questpie:app", "gevent, fast", {}),
    "floor-gthread": ("floor:app", "gthread", {}),
    "floor-in-worker-gthread": ("floor:in_worker", "gthread", {}),
    "questpie-gthread": ("questpie:app", "gthread", {}),
    "questpie-sql-gthread": ("questpie:app", "gthread", _SQL),
    "baseline-gthread": ("questpie:app", "gthread", _SQL),
    "questpie-inline-gthread": ("questpie:app", "gthread", {"BENCHMARK_INLINE": "1"}),
    "django-mcpz-gthread": ("mcpz:app", "gthread", {}),
}
#: The same, for the job ``page``.
PAGE_CONTENDERS = {
    "floor": ("signed_in:with_view()", "gevent", {}),
    "questpie": ("signed_in:with_mcp()", "gevent", {}),
    "floor-gthread": ("signed_in:with_view()", "gthread", {}),
    "questpie-gthread": ("signed_in:with_mcp()", "gthread", {}),
}
_ALL = dict.fromkeys(JOBS, 1.0)
#: Two contenders, and by job how many times the second's rate the first's must be.
COMPARISONS = [
    ("questpie", "floor", {"page": 0.8}),
    ("questpie-gthread", "floor-gthread", {"page": 0.8}),
    ("questpie", "django-mcpz", _ALL),
    ("questpie-sql", "django-mcpz", {}),
    ("questpie-inline", "django-mcpz", {}),
    ("questpie-gthread", "django-mcpz-gthread", _ALL),
    ("questpie-sql-gthread", "django-mcpz-gthread", {}),
    ("questpie-inline-gthread", "django-mcpz-gthread", {}),
    ("floor-gthread", "django-mcpz-gthread", {}),
    ("floor-in-worker-gthread", "django-mcpz-gthread", {}),
    ("floor", "django-mcpz", {}),
    ("questpie", "sdk", {}),
    ("questpie-c-parser", "sdk", {}),
    ("questpie-granian", "sdk", {"call": 1.25}),
    ("questpie", "fastmcp", {}),
    ("questpie-sql", "baseline", _ALL),
    ("questpie-sql-gthread", "baseline-gthread", _ALL),
]
GUNICORN = {
    "gevent": ["--worker-class=gevent", "--http-parser=python"],
    "gevent, fast": ["--worker-class=gevent", "--http-parser=fast"],
    # By default, one caller may have nine of these. The client opens eight connections.
    "gthread": ["--worker-class=gthread", "--http-parser=python", "--threads=16"],
}
CLIENT_CORE, *_, SERVER_CORE = sorted(os.sched_getaffinity(0)) * 2


@dataclass(frozen=True)
class Contender:
    name: str
    port: int
    pid: int

    def reply(self, job):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)

        try:
            connection.request("POST", "/mcp", job.body, job.headers)
            return connection.getresponse().read()
        finally:
            connection.close()

    def cpu_seconds(self):
        """The user and system time of the server, and of its worker if it has one."""
        workers = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        # This is how Linux numbers a process's CPU clock.
        clocks = [~int(pid) << 3 | 2 for pid in [self.pid, *workers]]
        return sum(map(time.clock_gettime, clocks))


def server_command(app, server, port):
    if server == "uvicorn":
        options = ["--loop=uvloop", "--http=httptools", "--no-access-log"]
        return ["uvicorn", f"--port={port}", "--log-level=warning", *options, app]

    if server == "granian":
        options = ["--interface=wsgi", "--blocking-threads=8", "--log-level=error"]
        return ["granian", f"--port={port}", *options, app]

    options = ["--config=python:tests.benchmarks.workers", *GUNICORN[server]]
    return ["gunicorn", f"--bind=127.0.0.1:{port}", *options, app]


@contextmanager
def running(name, database, contenders=CONTENDERS, root=ROOT, **env):
    """:param root: Where the server finds the package and ``tests``."""
    app, server, own = contenders[name]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    command = server_command(f"tests.benchmarks.contenders.{app}", server, port)
    process = subprocess.Popen(
        ["taskset", "--cpu-list", str(SERVER_CORE), sys.executable, "-m", *command],
        cwd=root,
        env=os.environ | {"BENCHMARK_DATABASE": str(database)} | own | env,
        start_new_session=True,
    )

    try:
        while not listens(port):
            assert process.poll() is None, f"{name} did not start."
            time.sleep(0.1)

        yield Contender(name, port, process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

        process.wait()


def baseline_root(checkout, folder):
    """Return a folder that has another checkout's package, and this one's tests."""
    (root := folder / "baseline").mkdir()
    package = (checkout / "flask_questpie_mcp").resolve(strict=True)
    (root / package.name).symlink_to(package)
    (root / "tests").symlink_to(ROOT / "tests")
    return root


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ratio(rates, name, other):
    """The median of the rounds' ratios, and that with its quartiles as text."""
    ratios = [a / b for a, b in zip(rates[name], rates[other], strict=True)]
    low, middle, high = quantiles(ratios, method="inclusive")
    return middle, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def report(job, rates):
    """Print a job's figures, and return whether its targets held."""
    print(f"\n{job:26}{'per CPU second':>15}{'µs each':>9}")

    for name, values in rates.items():
        print(f"{name:26}{median(values):15.0f}{1e6 / median(values):9.0f}")

    held = True

    for name, other, targets in COMPARISONS:
        if name in rates and other in rates:
            middle, text = ratio(rates, name, other)

            if target := targets.get(job):
                text += f", target {target}: {'met' if middle >= target else 'MISSED'}"
                held &= middle >= target

            print(f"{name} / {other}: {text}", flush=True)

    return held


def run_rounds(jobs, names, start, options):
    """Report each job, and return whether the targets held."""
    rates = {job: defaultdict(list) for job in jobs}

    for _ in range(options.rounds):
        with ExitStack() as stack:
            contenders = [
                stack.enter_context(start(name))
                for name in names
                if name in options.only
            ]

            for job in jobs:
                for name, rate in measure(contenders, jobs[job], options.turns).items():
                    rates[job][name].append(rate)

    return all([report(job, rates[job]) for job in jobs])


def run_on_sqlite(jobs, options):
    with tempfile.TemporaryDirectory() as folder:
        make_database(database := Path(folder, "posts.sqlite"))
        baseline = options.baseline and baseline_root(options.baseline, Path(folder))
        roots = {n: baseline if "baseline" in n else ROOT for n in CONTENDERS}
        names = [name for name in roots if roots[name]]
        return run_rounds(
            jobs, names, lambda name: running(name, database, root=roots[name]), options
        )


def run_page(options):
    with postgresql() as server, server.database() as url:
        job = replace(PAGE, token=signed_in.fill_database(url, POSTS))
        start = partial(running, database=url, contenders=PAGE_CONTENDERS)
        return run_rounds({"page": job}, PAGE_CONTENDERS, start, options)


def main():
    jobs, names = [*JOBS, "page"], [*(CONTENDERS | PAGE_CONTENDERS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=7, help="at least 2")
    parser.add_argument("--turns", type=int, default=8, help="of each, in a round")
    parser.add_argument(
        "--baseline", type=Path, help="another checkout, to run with the SQL rule"
    )
    options = parser.parse_args()

    if options.rounds < 2:
        parser.error("--rounds must be at least 2")

    os.sched_setaffinity(0, {CLIENT_CORE})
    held = True

    if on_sqlite := {name: JOBS[name] for name in options.jobs if name in JOBS}:
        held &= run_on_sqlite(on_sqlite, options)

    if "page" in options.jobs:
        held &= run_page(options)

    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
