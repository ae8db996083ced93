"""What tasks leave in the database and the log, and what bounds that."""

import pytest
from flask import abort, request

from .app import TASKS, YES

NOTE = {"text": "note"}
AUDIT = (
    "SELECT principal_id, client_id, tool, outcome FROM mcp_audit ORDER BY created_at"
)


def outcomes(site):
    return sorted(row.outcome for row in site.sql(AUDIT))


def test_only_a_callers_latest_results_are_kept(new_site, database_url):
    site = new_site(
        queue=True, MCP_MAX_TASKS_PER_PRINCIPAL=2, MCP_MAX_TASK_RESULTS_PER_PRINCIPAL=2
    )
    ann, bob = site.client(), site.client("secret-bob")
    bobs, unfinished, ids = bob.start(), ann.start(), []
    site.run(bobs)

    for _ in range(5):
        ids.append(ann.start())
        site.run(ids[-1])

    gone = ["error" in ann.send("tasks/get", {"taskId": each}) for each in ids]
    assert gone == [True, True, False, False, False]
    assert ann.get(unfinished)["status"] == "working"
    assert bob.get(bobs)["status"] == "completed"
    assert site.sql("SELECT id FROM mcp_task_leases") == []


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


def test_hook_that_needs_a_credential_is_logged(new_site, caplog):
    site = new_site(queue=True)
    site.app.before_request(lambda: None if request.authorization else abort(403))
    site.client().start()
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
