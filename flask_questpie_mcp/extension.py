"""The extension object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from flask import Flask, current_app, has_app_context
from sqlalchemy import MetaData

from .cli import mcp as commands
from .context import Context, Principal
from .data.db.forks import watch_connections
from .declaring import Declarer
from .errors import ConfigurationError, ToolError
from .server.blueprint import create_blueprint
from .server.changes import ToolHandle, notify_subscribers
from .server.pending_changes import PROMPTS, RESOURCES
from .server.state import Endpoint, endpoint_of
from .server.view_context import error_response, view_context
from .settings import EXTENSION_KEY
from .subrequest import init_subrequests
from .tables.definitions import metadata
from .transports.http import MCPMiddleware

if TYPE_CHECKING:
    from .testing import TestClient
    from .transports.workload.authorization import Workload
    from .transports.workload.port import WorkloadPort, WorkloadServer


class QuestpieMCP(Declarer):
    """Make a Flask app a Model Context Protocol server.

    :param app: The app. Omit it to call :meth:`init_app` later, on any number of apps.
    :param db_session: A ``scoped_session`` or a ``sessionmaker``. The default is the
        app's Flask-SQLAlchemy or Flask-SQLAlchemy-Lite session, if it has one.
    """

    def __init__(self, app: Flask | None = None, *, db_session: Any = None) -> None:
        super().__init__()
        watch_connections()
        self._db_session = db_session
        self._endpoints: WeakSet[Endpoint] = WeakSet()

        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Read the app's config, and register the endpoint and ``flask mcp``.

        :param app: The app, with its ``MCP_*`` config keys already set.
        """
        if EXTENSION_KEY in app.extensions:
            raise ConfigurationError(
                f"The app {app.name!r} already has a QuestpieMCP. Use that one."
            )

        endpoint = Endpoint(app, self._declared, self._db_session)
        blueprint = create_blueprint(endpoint)

        if endpoint.settings.sign_in:
            from .signin.routes import init_sign_in

            init_sign_in(endpoint, blueprint)

        app.register_blueprint(blueprint)
        init_subrequests(app)
        app.extensions[EXTENSION_KEY] = endpoint
        app.wsgi_app = MCPMiddleware(endpoint)  # type: ignore[method-assign]
        app.cli.add_command(commands)
        self._endpoints.add(endpoint)

        if endpoint.settings.tables:
            endpoint.tables.enable()

        if self._declared.tasks:
            self._enable_tasks()

        if ToolError not in app.error_handler_spec[None][None]:
            app.register_error_handler(ToolError, error_response)

    @property
    def metadata(self) -> MetaData:
        """The extension's tables, for Alembic's ``target_metadata``."""
        return metadata

    def context(self) -> Context:
        """Return a ``ctx`` for the current request, so a view can use the rules."""
        return view_context(self._endpoint_of(current_app))

    def scopes(self, app: Flask | None = None) -> list[str]:
        """Return every OAuth scope that the app's catalog uses.

        :param app: The default is the current app, or else the extension's only one.
        """
        endpoints = (
            self._current_endpoints() if app is None else [self._endpoint_of(app)]
        )

        if len(endpoints) != 1:
            raise ConfigurationError("Pass the app: 'mcp.scopes(app)'.")

        return list(endpoints[0].catalog.scopes())

    def get_tool(self, name: str) -> ToolHandle:
        """Return a handle to enable, disable, remove or update a tool.

        :param name: The name of a custom or generated tool, such as ``posts_delete``.
        """
        return ToolHandle(name, self._declared, self._current_endpoints)

    def resource_updated(self, uri: str) -> None:
        """Notify the subscribers who may read a resource that it has changed.

        :param uri: The URI exactly as subscribers named it, not a template.
        """
        for endpoint in self._current_endpoints():
            notify_subscribers(endpoint, RESOURCES, uri.encode())

    def prompts_changed(self) -> None:
        """Notify subscribers that the list of prompts has changed."""
        for endpoint in self._current_endpoints():
            notify_subscribers(endpoint, PROMPTS, b"")

    def run_task(self, task_id: str) -> None:
        """Run a queued task. Needs an app context. Running it twice does nothing.

        :param task_id: The id that the :meth:`task_runner` was given.
        """
        from .tasks.run import run_task

        endpoint = self._endpoint_of(current_app)
        endpoint.resolve()

        if endpoint.tasks is None:
            raise ConfigurationError(
                "This app declares no tool with 'task=True'. A worker must create the"
                " same app as the web process does."
            )

        run_task(endpoint.tasks, task_id)

    def revoke_connections(self, user: Any) -> int:
        """Revoke a user's connections and personal tokens, and return how many.

        Call this when a password is reset. Pending authorization codes are revoked too.

        :param user: The app's user, or their principal's id.
        """
        count = 0

        for endpoint in self._current_endpoints():
            if endpoint.settings.sign_in:
                from .signin.connections import revoke_user

                count += revoke_user(endpoint, user)

        return count

    def test_client(self, app: Flask, principal: Principal | None = None) -> TestClient:
        """Return a client for the app's tests.

        :param app: An app that this extension was initialized on.
        :param principal: The caller. The default is anonymous.
        """
        if not (isinstance(app, Flask) and isinstance(principal, Principal | None)):
            raise ConfigurationError(
                "The test client takes a Principal, after the app:"
                " mcp.test_client(app, Principal(str(user.id)))."
            )

        from .testing import TestClient

        return TestClient(self._endpoint_of(app), principal)

    def workload_port(self, app: Flask, workload: Workload) -> WorkloadPort:
        """Return a port for calling the custom tools that opt in to workloads.

        :param app: An app that this extension was initialized on.
        :param workload: The job, and the callbacks that authorize it.
        """
        from .transports.workload.port import WorkloadPort

        return WorkloadPort(self._endpoint_of(app), workload)

    def workload_server(self, app: Flask, workload: Workload) -> WorkloadServer:
        """Return an MCP server with every tool that opts in to workloads.

        :param app: An app that this extension was initialized on.
        :param workload: The job, and the callbacks that authorize it.
        """
        from .transports.workload.port import WorkloadServer

        return WorkloadServer(self._endpoint_of(app), workload)

    def _enable_tasks(self) -> None:
        from .tasks.methods import TaskService

        for endpoint in self._endpoints:
            endpoint.tasks = endpoint.tasks or TaskService(endpoint)
            endpoint.tables.enable()

    def _endpoint_of(self, app: Flask) -> Endpoint:
        endpoint = endpoint_of(app)

        if endpoint not in self._endpoints:
            raise ConfigurationError(f"The app {app.name!r} has another QuestpieMCP.")

        return endpoint

    def _current_endpoints(self) -> list[Endpoint]:
        """Return the current app's endpoint, or every app's outside an app context."""
        current = (
            current_app.extensions.get(EXTENSION_KEY) if has_app_context() else None
        )
        return (
            [current]
            if current and current in self._endpoints
            else list(self._endpoints)
        )
