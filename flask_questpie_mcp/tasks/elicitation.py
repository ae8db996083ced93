"""A task's questions to its client, and their answers.

A question ends the run, and the task is queued again once it has its answers.

The row holds ``open`` (by the key that the client sees, the handler's key and the
request), ``answers`` (by the handler's key) and ``keys`` (all that were ever shown).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config import Settings
from ..errors import ToolError
from ..operation import check_input, check_output_bytes
from ..protocol.messages import InputRequired, encode
from ..server.call import Call
from .rows import Task

_MAX_QUESTIONS = 256


def answers_of(task: Task) -> dict[str, Any]:
    return task.questions["answers"] if task.questions else {}


def open_requests(task: Task) -> dict[str, Any]:
    return {key: request for key, (_, request) in task.questions["open"].items()}


def check(call: Call, task: Task, needed: InputRequired) -> None:
    """Raise if a run's questions can't be asked."""
    call.signal.check()
    check_output_bytes(encode(needed.requests), call.endpoint.settings)

    if task.questions and len(task.questions["keys"]) >= _MAX_QUESTIONS:
        raise ToolError(
            f"The task still lacks answers after {_MAX_QUESTIONS} questions."
        )


def ask(task: Task, needed: InputRequired) -> dict[str, Any]:
    """Open a run's questions. The protocol forbids showing the same key twice."""
    keys, opened = [*task.questions["keys"]] if task.questions else [], {}

    for own_key, request in needed.requests.items():
        key = own_key

        while key in keys:
            key = f"{key}-{len(keys)}"

        keys.append(key)
        opened[key] = [own_key, request]

    return {"open": opened, "answers": needed.answers, "keys": keys}


def answer(
    task: Task, responses: Mapping[str, Any], settings: Settings
) -> dict[str, Any] | None:
    """Return the questions with these answers, or ``None`` if none of them is open."""
    opened = dict(task.questions["open"])
    new = {opened.pop(key)[0]: responses[key] for key in responses if key in opened}

    if not new:
        return None

    answers = answers_of(task) | new
    check_input(answers, settings)
    return {**task.questions, "open": opened, "answers": answers}
