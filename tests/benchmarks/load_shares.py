"""The load run's third part: one caller takes all that it can, beside two others.

The app is preloaded, and has queried at import. One caller starts tasks, polls each of
them, and repeats slow calls from many connections. Meanwhile other users list their
notes, one call at a time, and so does one more with large filters that all differ.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import sqlalchemy as sa

from tests.support.servers import serve

from .load_app import Note
from .load_client import Caller
from .load_memory import MALLOC_ARENA_MAX, MAX_GROWTH, WARM_UP, resident_mib

WORKERS = 2
OPTIONS = {"gthread": ["--threads=64"], "gevent": []}
USERS = [f"user{number}" for number in range(20)]
_POLLERS, _SLOW_CALLERS = 8, 24
_OPERATORS = ["eq", "ne", "gt", "gte", "lt", "lte"]


def poll_a_task(port, random, stop):
    with closing(Caller("greedy", port)) as caller:
        task, error = caller.call("linger_later", {"seconds": 3})

        while not error and "taskId" in task and not stop.wait(0.05):
            status, busy = caller.call("mcp_task_get", {"taskId": task["taskId"]})
            task = task if busy else status

    stop.wait(0.2)
    return "tasks unfinished" if error or "taskId" in task else "tasks finished"


def call_slowly(port, random, stop):
    with closing(Caller("greedy", port)) as caller:
        _, error = caller.call("linger", {"seconds": 2})

    stop.wait(random.uniform(0, 1.5))  # Its own tasks get a turn in the gaps.
    return "slow calls refused" if error else "slow calls"


def list_notes(port, random, stop, where=None):
    """Each user has one note, which must be all of the reply."""
    with closing(Caller(random.choice(USERS), port)) as caller:
        page, error = caller.call("notes_list", {"where": where} if where else {})

    if error:
        return "others busy"

    assert [row["marker"] for row in page["docs"]] == [caller.name], page
    return "large filters" if where else "lists"


def filter_notes(port, random, stop):
    """Send 16 by 16 clauses, with operators that no earlier filter had."""
    groups = [
        [{"id": {random.choice(_OPERATORS): 0}} for _ in range(15)] for _ in range(16)
    ]
    where = {"AND": [{"OR": [*group, {"id": {"gt": 0}}]} for group in groups]}
    return list_notes(port, random, stop, where)


def repeat(action, port, seed, stop):
    outcomes, random = Counter(), Random(seed)

    while not stop.wait(0.01):
        try:
            outcomes[action(port, random, stop)] += 1
        except Exception as error:
            print(f"  {action.__name__}: {error!r:.200}")
            outcomes["wrong replies"] += 1

    return outcomes


def add_notes(url):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        Note.metadata.create_all(connection)
        connection.execute(sa.insert(Note), [{"owner": u, "marker": u} for u in USERS])


def run(kind, url, seconds):
    """Print one server's figures, and return whether the others were unaffected."""
    add_notes(url)
    actions = [poll_a_task] * _POLLERS + [call_slowly] * _SLOW_CALLERS
    actions += [list_notes, filter_notes]
    stop, memory = threading.Event(), []
    site = serve(
        "tests.benchmarks.load_app:create_app(MCP_TASK_TOOLS=True)",
        kind,
        workers=WORKERS,
        env={
            "BENCHMARK_DATABASE": url,
            "MALLOC_ARENA_MAX": MALLOC_ARENA_MAX,
            "PSYCOPG_WAIT_FUNC": "wait_poll",
        },
        options=["--preload", "--log-level=warning", *OPTIONS[kind]],
    )

    with site as server, ThreadPoolExecutor(len(actions)) as pool:
        running = [
            pool.submit(repeat, action, server.port, seed, stop)
            for seed, action in enumerate(actions)
        ]

        try:
            for share in (WARM_UP, 1 - WARM_UP):
                stop.wait(seconds * share)
                memory.append(sum(map(resident_mib, server.workers)))
        finally:
            stop.set()

    outcomes = sum((each.result() for each in running), Counter())
    growth = memory[1] / memory[0] - 1
    print(f"{kind}, shares: {dict(outcomes.most_common())}")
    print(f"  wrong replies, such as another's row: {outcomes['wrong replies']}")
    print(f"  others answered busy: {outcomes['others busy']}")
    print(f"  resident MiB: {memory[0]:.1f}, then {memory[1]:.1f} ({growth:+.1%})")
    return (
        all(outcomes[each] for each in ("lists", "large filters", "tasks finished"))
        and not (outcomes["wrong replies"] or outcomes["others busy"])
        and growth < MAX_GROWTH
    )
