"""Requests per second of server CPU, beside the peers and a bare Flask view.

Each contender is one worker on one core, and wrk has another. They take turns in short
rounds, and are compared within each round, so that a machine's drift cancels out.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from statistics import median, quantiles

from tests.support.servers import ROOT

from .jobs import JOBS, make_database

#: The app and the server of each contender.
CONTENDERS = {
    "floor": ("floor:app", "gevent"),
    "floor-with-rule": ("floor:with_rule", "gevent"),
    "questpie": ("questpie:app", "gevent"),
    "django-mcpz": ("mcpz:app", "gevent"),
    "sdk": ("sdk:app", "uvicorn"),
    "fastmcp": ("fast:app", "uvicorn"),
    "questpie-c-parser": ("questpie:app", "gevent, fast"),
    "floor-gthread": ("floor:app", "gthread"),
    "questpie-gthread": ("questpie:app", "gthread"),
    "django-mcpz-gthread": ("mcpz:app", "gthread"),
}
COMPARISONS = [
    *(("questpie", other) for other in ("floor", "floor-with-rule", "django-mcpz")),
    *(("questpie", other) for other in ("sdk", "fastmcp")),
    ("questpie-c-parser", "sdk"),
]
#: How many times another's rate this project's must be.
TARGETS = {
    "call": {"floor": 0.70, "sdk": 1.15},
    "rows": {"floor": 0.70, "sdk": 2, "django-mcpz": 1.15},
    "list": {"floor": 0.75, "sdk": 10, "django-mcpz": 1},
}
CONNECTIONS = 8
GUNICORN = {
    "gevent": ["--worker-class=gevent", "--http-parser=python"],
    "gevent, fast": ["--worker-class=gevent", "--http-parser=fast"],
    "gthread": ["--worker-class=gthread", "--http-parser=python", "--threads=8"],
}
WRK_CORE, *_, SERVER_CORE = sorted(os.sched_getaffinity(0)) * 2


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

    options = ["--config=python:tests.benchmarks.workers", *GUNICORN[server]]
    return ["gunicorn", f"--bind=127.0.0.1:{port}", *options, app]


@contextmanager
def running(name, database, **env):
    app, server = CONTENDERS[name]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    command = server_command(f"tests.benchmarks.contenders.{app}", server, port)
    process = subprocess.Popen(
        ["taskset", "--cpu-list", str(SERVER_CORE), sys.executable, "-m", *command],
        cwd=ROOT,
        env=os.environ | {"BENCHMARK_DATABASE": str(database)} | env,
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


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def rate(contender, job, seconds, folder):
    """One round. A reply is checked in full, and all others must equal it."""
    expected = contender.reply(job)
    job.check(expected, bare=contender.name.startswith("floor"))
    (folder / "request").write_bytes(job.body)
    (folder / "reply").write_bytes(expected)
    command = [
        *("taskset", "--cpu-list", str(WRK_CORE), "wrk", "--threads", "1"),
        *("--connections", str(CONNECTIONS), "--duration", f"{seconds}s"),
        *("--timeout", "60s", "--script", Path(__file__).with_name("check.lua")),
        *(f"-H{name}: {value}" for name, value in job.headers.items()),
        f"http://127.0.0.1:{contender.port}/mcp",
        *("--", folder / "request", folder / "reply"),
    ]
    before = contender.cpu_seconds()
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    spent = contender.cpu_seconds() - before
    count, wrong, sample = output.partition("\nresult\t")[2].split("\t", 2)
    assert wrong == "0", f"{contender.name}: {wrong} wrong or lost, such as {sample}"
    wait_until_idle(contender)
    return int(count) / spent


def wait_until_idle(contender):
    """wrk leaves requests behind, which must not run into the next contender's turn."""
    before = 0

    while (now := contender.cpu_seconds()) - before > 0.001:
        before = now
        time.sleep(0.05)


def measure(contenders, job, rounds, seconds, folder):
    rates = {each.name: [] for each in contenders}

    for each in contenders:
        rate(each, job, seconds, folder)

    for round in range(rounds):
        for each in contenders[:: -1 if round % 2 else 1]:
            rates[each.name].append(rate(each, job, seconds, folder))

    return rates


def ratio(rates, name, other):
    """The median of the rounds' ratios, and that with its quartiles as text."""
    ratios = [a / b for a, b in zip(rates[name], rates[other], strict=True)]
    low, middle, high = quantiles(ratios, method="inclusive")
    return middle, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def report(job, rates):
    """Print a job's figures, and give whether its targets held."""
    print(f"\n{job:22}{'per CPU second':>15}{'µs each':>9}  share of its floor")

    for name, values in rates.items():
        floor = "floor-gthread" if name.endswith("gthread") else "floor"
        share = ratio(rates, name, floor)[1] if floor in rates and floor != name else ""
        print(f"{name:22}{median(values):15.0f}{1e6 / median(values):9.0f}  {share}")

    held = True

    for name, other in COMPARISONS:
        if name in rates and other in rates:
            middle, text = ratio(rates, name, other)

            if name == "questpie" and (target := TARGETS[job].get(other)):
                text += f", target {target}: {'met' if middle >= target else 'MISSED'}"
                held &= middle >= target

            print(f"{name} / {other}: {text}")

    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=11, help="at least 2")
    parser.add_argument("--seconds", type=int, default=1, help="for each turn")
    options = parser.parse_args()

    if options.rounds < 2:
        parser.error("--rounds must be at least 2")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = folder / "posts.sqlite"
        make_database(database)
        contenders = [stack.enter_context(running(n, database)) for n in options.only]
        held = True

        for name in options.jobs:
            rates = measure(
                contenders, JOBS[name], options.rounds, options.seconds, folder
            )
            held &= report(name, rates)

    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
