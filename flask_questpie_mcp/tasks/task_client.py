"""The ``Client`` of a task, rebuilt from the request that started it."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

from flask.json.tag import TaggedJSONSerializer
from werkzeug.local import LocalProxy

from ..auth import login
from ..compat import set_login_user
from ..context import Identity, Principal, identity_of
from ..server.call import Call
from ..server.flask_request import entry_environ
from ..server.saved_requests import SavedClient, SavedRequest
from ..server.state import Endpoint
from .rows import Task


def save_request(call: Call) -> SavedRequest:
    data = {
        # As they were sent, because coerced ones may not be JSON.
        "arguments": call.message.params.get("arguments"),
        "answers": dict(call.answers),
        "request_id": call.request_id or 0,
        "capabilities": dict(call.client_capabilities),
    }
    return SavedRequest.of(call, data)


def renew_token(call: Call, task: Task, stored: str) -> str:
    """Return a task's request with this call's token, if it needs one to run again.

    The first may have expired while the user was answering.
    """
    app = call.endpoint.app
    saved = SavedRequest.open(app, task.id, stored) if task.version > 1 else None

    if not (
        saved and saved.found_by == "token" and identity_of(call.context).verify_again
    ):
        return stored

    token = {"HTTP_AUTHORIZATION": entry_environ()["HTTP_AUTHORIZATION"]}
    return replace(saved, environ=dict(saved.environ.items()) | token).seal(
        app, task.id
    )


def open_client(endpoint: Endpoint, task: Task, stored: str) -> SavedClient | None:
    """Return a task's client, or ``None`` if its request can't be decrypted."""
    if task.version == 1:
        return _Format1Client(endpoint, json.loads(stored))

    saved = SavedRequest.open(endpoint.app, task.id, stored)
    return None if saved is None else SavedClient(endpoint, saved)


class _Format1Client(SavedClient):
    """Format 1 kept no credential, so the app's login can't find its caller again."""

    def __init__(self, endpoint: Endpoint, stored: dict[str, Any]) -> None:
        post = {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json"}
        saved = SavedRequest(
            principal=stored["principal"] and Principal(**stored["principal"]),
            session=TaggedJSONSerializer().loads(stored["session"]),
            environ=stored["environ"] | post,
            transport=stored["transport"],
            found_by="login" if stored["by_login"] else None,
            system=stored["system"],
            has_user=stored["has_user"],
            data=stored,
        )
        super().__init__(endpoint, saved)

    def authenticate(self, call: Call) -> Identity:
        if self.saved.found_by and login.manager_of(self.endpoint.app) is not None:
            set_login_user(LocalProxy(partial(_login_user, call)))

        return super().authenticate(call)

    def _find_caller(self) -> Identity:
        return self._resume()


def _login_user(call: Call) -> Any:
    return login.as_login_user(call.context.user)
