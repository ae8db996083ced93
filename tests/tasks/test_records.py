"""What tasks leave in the database and the log, and what bounds that."""

import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import sqlalchemy as sa

from tests.support.relay import relay
from tests.support.waiting import eventually

from .app import TASKS, YES

NOTE = {"text": "note"}
TWO_RESULTS = {
    "MCP_MAX_TASKS_PER_PRINCIPAL": 2,
    "MCP_MAX_TASK_RESULTS_PER_PRINCIPAL": 2,
}
AUDIT = (
    "SELECT principal_id, client_id, tool, outcome FROM mcp_audit ORDER BY created_at"
)


def outcomes(site):
    return sorted(row.outcome for row in site.sql(AUDIT))


def test_only_a_callers_latest_fetched_results_are_kept(new_site, database_url):
    site = new_site(queue=True, **TWO_RESULTS)
    ann, bob = site.client(), site.client("secret-bob")
    bobs, unfinished, ids = bob.start(), ann.start(), []
    site.run(bobs)

    for _ in range(5):
        ids.append(ann.start())
        site.run(ids[-1])
        ann.get(ids[-1])

    gone = ["error" in ann.send("tasks/get", {"taskId": each}) for each in ids]
    assert gone == [True, True, False, False, False]
    assert ann.get(unfinished)["status"] == "working"
    assert bob.get(bobs)["status"] == "completed"
    assert site.sql("SELECT id FROM mcp_task_leases") == []


@pytest.mark.parametrize("capabilities", [TASKS, {}])
def test_results_are_kept_until_fetched(new_site, database_url, capabilities):
    site = new_site(queue=True, MCP_TASK_TOOLS=True, **TWO_RESULTS)
    ann = site.client()
    never_fetched = ann.start()
    ann.get(never_fetched)  # It has no result yet.
    site.run()

    for _ in range(3):
        ann.cancel(ann.start())

    site.run(last := ann.start())
    code, text = ann.error("add_note", NOTE)
    assert code == "busy" and "not fetched the results of 2 tasks" in text
    site.client("secret-bob").start()

    if capabilities:
        ann.get(last)
    else:
        site.client(capabilities={}).value("mcp_task_get", {"taskId": last})

    ann.start()
    assert ann.get(never_fetched)["status"] == "completed"


def test_expired_results_are_not_waited_for(new_site):
    site = new_site(queue=True, **TWO_RESULTS)

    for _ in range(2):
        site.run(site.client().start())

    site.sql("UPDATE mcp_tasks SET expires_at = 1")
    site.client().start()


def test_a_fetch_counts_while_another_task_locks_sqlite(new_site):
    site = new_site(queue=True, **TWO_RESULTS)
    ann = site.client()
    ids = [ann.start(), ann.start()]
    site.run(), site.run()
    site.client("secret-bob").start("flush pause")
    thread = site.run_in_background()
    assert [ann.get(each)["status"] for each in ids] == ["completed"] * 2
    site.resume.set()
    thread.join()
    ann.start()


def test_rate_limit_counts_starts_and_polls_but_not_runs(new_site):
    site = new_site(queue=True, MCP_RATE_LIMIT="2/hour")
    client = site.client()
    task_id = client.start()
    site.run()
    assert client.get(task_id)["status"] == "completed"
    assert client.error("add_note", NOTE)[0] == "busy"
    assert "MCP_RATE_LIMIT" in str(client.send("tasks/get", {"taskId": task_id}))
    assert site.queued == []


def test_run_is_audited_before_it_can_commit(new_site, database_url):
    """So a run that commits a stage and is then killed has left a record."""
    site = new_site(queue=True, MCP_AUDIT=True)
    site.client().start("commit pause")
    thread = site.run_in_background()
    assert site.sql(AUDIT) == [("ann", "cli", "add_note", "unfinished")]
    site.resume.set()
    thread.join()
    assert site.sql(AUDIT) == [("ann", "cli", "add_note", "ok")]


def test_each_run_has_at_most_one_audit_record(new_site):
    site = new_site(queue=True, MCP_AUDIT=True)
    client = site.client()

    for steps in ("crash", "ask"):
        client.start(steps)
        site.run()

    client.start()
    site.change_user("ann", may_import=False)
    site.run()
    assert outcomes(site) == ["internal"]


def test_audit_of_a_task_that_commits_and_asks_twice(new_site):
    site = new_site(queue=True, MCP_AUDIT=True)
    client = site.client()
    task_id = client.start("commit ask")

    for answer in ({"action": "accept", "content": {}}, YES):
        site.run()
        [key] = client.get(task_id)["inputRequests"]
        client.answer(task_id, **{key: answer})

    site.run()
    assert "isError" not in client.get(task_id)["result"]
    assert outcomes(site) == ["input_required", "input_required", "ok"]


def test_refused_run_is_logged(new_site, caplog):
    site = new_site(queue=True)
    site.client().start()
    site.revoked.add("secret-ann")
    site.run()
    assert "A task of 'add_note' was refused" in caplog.text


def test_worker_with_another_database_is_logged(new_site, caplog):
    new_site(queue=True).run("0" * 32)
    assert "different database" in caplog.text


@pytest.mark.parametrize("capabilities", [TASKS, {}])
def test_invalid_arguments_are_audited_as_in_an_ordinary_call(new_site, capabilities):
    site = new_site(queue=True, MCP_AUDIT=True)
    client = site.client(capabilities=capabilities)
    assert client.error("add_note", {})[0] == "invalid_input"
    assert site.sql(AUDIT) == [("ann", "cli", "add_note", "invalid_input")]


def test_starting_a_task_is_not_audited_as_a_success(new_site):
    site = new_site(queue=True, MCP_AUDIT=True)
    site.client().start()
    assert outcomes(site) == []


class Restartable:
    """Puts a relay before a site's database, to cut its connections and refuse more."""

    def __init__(self, site, stack):
        self._stack = stack

        with site.app.app_context():
            self._engine = site.db.engine

        self.start()
        self._engine.dispose()
        sa.event.listen(self._engine, "do_connect", self._connect)
        stack.callback(sa.event.remove, self._engine, "do_connect", self._connect)
        stack.callback(self._engine.dispose)

    def start(self):
        self._running = self._stack.enter_context(ExitStack())
        front = self._running.enter_context(relay(self._engine.url))
        self._port = urlsplit(front.url).port

    def stop(self):
        self._running.close()

    def _connect(self, dialect, record, args, options):
        return dialect.connect(*args, **options | {"port": self._port})


@pytest.mark.parametrize("database_url", ["postgresql", "mariadb"], indirect=True)
@pytest.mark.parametrize("moment", ["before the run", "during the run"])
def test_worker_outlasts_a_database_restart(new_site, database_url, caplog, moment):
    """Its queue won't deliver the task again."""
    site = new_site(queue=True, MCP_AUDIT=True)

    with ExitStack() as stack:
        database = Restartable(site, stack)
        task_id = site.client().start("flush pause")

        if moment == "during the run":
            thread = site.run_in_background()
            database.stop()
        else:
            database.stop()
            (thread := threading.Thread(target=site.run)).start()

        site.resume.set()
        eventually(lambda: caplog.text.count("waits for the database") > 1)
        database.start()
        thread.join()
        ended = site.client().get(task_id)["status"], site.notes()

    is_lost = moment == "during the run"
    assert ended == (("failed", []) if is_lost else ("completed", ["note"]))
