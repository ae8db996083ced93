"""The ``Client`` of a task, rebuilt from the request that started it."""

from __future__ import annotations

import sys
from functools import partial
from io import BytesIO
from typing import Any

from flask import session
from werkzeug.local import LocalProxy

from ..auth import login
from ..auth.callers import Unauthenticated
from ..compat import set_login_user
from ..context import Identity
from ..server.call import Call, Client, Outcome
from ..server.flask_request import run_flask_request
from .saved_request import SavedRequest
from .task_state import TaskState


class TaskClient(Client):
    """Stands in for the client that started a task."""

    can_wait = False

    def __init__(
        self, task_state: TaskState, saved: SavedRequest, token: str | None
    ) -> None:
        self.task_state = task_state
        self.state = task_state.app_state
        self.signer = self.state.runtime.local_signer
        self.transport = saved.transport
        self.saved = saved
        self.principal = saved.load_principal()
        self._token = token

    def run(self, call: Call) -> Outcome:
        environ = {
            **self.saved.environ,
            "REQUEST_METHOD": "POST",
            "CONTENT_TYPE": "application/json",
            "wsgi.version": (1, 0),
            "wsgi.input": BytesIO(),
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": True,
            "wsgi.run_once": False,
        }
        return run_flask_request(call, environ)

    def authenticate(self, call: Call) -> Identity:
        if values := self.saved.load_session():
            session.update(values)
            session.modified = False  # A server-side session would be stored anew.

        if self.saved.by_login:
            # As in the first request, the user loader may need what the hooks set up.
            if login.manager_of(self.state.app) is not None:
                set_login_user(LocalProxy(partial(_login_user, call)))

            return Identity(self.principal, self._load_user, pinned=False)

        return self.identify()

    def identify(self) -> Identity:
        """Return the caller, or raise if their user or token is no longer valid."""
        callers = self.state.runtime.callers

        if self.principal is None:
            return callers.anonymous(system=self.saved.system)

        if callers.is_revoked(self.principal):
            raise Unauthenticated

        if self._token is not None:
            identity = callers.from_token(self._token)

            # The result goes to the task's owner, so it must not run as anyone else.
            if identity.principal is None or identity.principal.id != self.principal.id:
                raise Unauthenticated

            return identity

        if not self.saved.has_user:
            return Identity(self.principal, None)

        return callers.from_principal(self.principal)

    def _load_user(self) -> Any:
        identity = self.identify()
        return identity.user if identity.principal and identity.load_user else None


def _login_user(call: Call) -> Any:
    return login.as_login_user(call.context.user)
