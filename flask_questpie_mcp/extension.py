""":class:`QuestpieMCP`, with its decorators and other declarations.

Declaring needs no app. ``init_app`` reads an app's config and adds the endpoint, and on
first use the two resolve into that app's catalog. Nothing can be declared after that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from weakref import WeakSet

from flask import Flask, current_app, has_app_context
from sqlalchemy import MetaData

from .auth.callers import Loaders
from .cli import mcp as commands
from .collections.declare import CollectionOptions, Declaration, declare
from .config import EXTENSION_KEY
from .context import Context, Principal
from .db.drivers import watch_connections
from .db.tables import metadata
from .errors import ConfigurationError, ToolError
from .handlers.resources import Completers, Prompt, Provider, Resource, prompt, resource
from .handlers.signatures import check_handler, declared_access, docstring
from .handlers.tools import ToolOptions, custom_tool
from .operation import Tool
from .release import Rule, add_unique, check_keys
from .routes.declare import RouteDeclaration, RouteOptions, declare_route
from .server.endpoint import Endpoint, endpoint_of
from .server.flask_request import create_blueprint, error_response, view_context
from .server.observability import AuditRecord, Sink, has_other_apps, read_audit
from .server.streams import PROMPTS, RESOURCES
from .server.subscriptions import ToolHandle, notify_subscribers
from .subrequest import init_subrequests
from .transports.http import MCPMiddleware

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .approvals.service import Approvals
    from .signin.connections import Connection
    from .tasks.queue import TaskTool
    from .testing import TestClient
    from .workloads import Workload, WorkloadPort, WorkloadServer


F = TypeVar("F", bound=Callable[..., Any])
ScopeSpec = str | Sequence[str] | Literal[False]

_REQUIRED: Any = object()


class QuestpieMCP:
    """Make a Flask app a Model Context Protocol server.

    :param app: The app. Omit it to call :meth:`init_app` later, on any number of apps.
    :param db_session: A ``scoped_session`` or a ``sessionmaker``. The default is the
        app's Flask-SQLAlchemy or Flask-SQLAlchemy-Lite session, if it has one.
    """

    def __init__(self, app: Flask | None = None, *, db_session: Any = None) -> None:
        self._declared = Declarations()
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

        self._enable_files()

        if ToolError not in app.error_handler_spec[None][None]:
            app.register_error_handler(ToolError, error_response)

    def tool(
        self,
        name: str | None = None,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec = _REQUIRED,
        input_schema: Any = None,
        output_schema: Any = None,
        task: bool | Literal["required"] = False,
        before_task: Callable[[Any, Context], object] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Callable[[F], F]:
        """Register ``handler(args, ctx)``, or a function with type hints, as a tool.

        :param name: Up to 128 letters, digits, ``_``, ``-`` and ``.``. The default is
            the function's name.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes: one, a list, or ``False`` for none.
        :param input_schema: The schema of ``args``. The default is built from the
            function's type hints.
        :param output_schema: The schema that the result is dumped through. The default
            is built from the return type.
        :param task: Whether it may run in the background, or ``"required"`` if it must.
        :param before_task: Called with ``(args, ctx)`` in the request, before a task is
            stored. It can refuse the call, or ask the user first.
        :param title: The name that people see.
        :param description: The text that the agent reads. The default is the docstring.
        :param read_only: Tells clients that the tool changes nothing. Its call is
            rolled back.
        :param destructive: Tells clients whether the tool can destroy data.
        :param idempotent: Tells clients whether a call is safe to repeat.
        :param open_world: Tells clients whether the tool reaches outside the app.
        :param icons: A list of ``mcp_types.Icon``, or of dicts with its wire names.
        :param meta: Sent as the tool's ``_meta``.
        :param ui: The ``ui://`` resource that shows the result as a page in the chat.
        :param timeout_ms: Replaces ``MCP_TIMEOUT_MS`` for this tool, up to 300,000. A
            task's default is ten minutes, and it may have up to a day.
        :param workload: Opts in to workloads: a dict with ``capabilities``, and
            optionally ``handoff``.
        :param confirm: Whether a person must approve each call's arguments first.
        :param approver: A function of ``(ctx, requester)`` that says who may approve,
            which is then done only on the app's page. ``ctx`` is the person there, and
            ``requester`` the calling :class:`Principal`.
        """
        _require("tool", access=access, scopes=scopes)
        check_keys(options, ToolOptions.__annotations__, "'mcp.tool'")
        is_task = task is not False or before_task is not None
        task_timeout_ms = options.pop("timeout_ms", None) if is_task else None

        def decorator(handler: F) -> F:
            named = _name(name, handler)
            tool = custom_tool(
                handler,
                named,
                declared_access(access, scopes, named),
                input_schema,
                output_schema,
                options,
            )

            declared, as_task = self._declarations(options), None

            if is_task:
                from .tasks.methods import task_tool

                as_task = task_tool(tool, task, task_timeout_ms, before_task)

            add_unique(declared.tools, named, tool, "tools")

            if as_task is not None:
                declared.tasks[named] = as_task
                self._enable_tasks()

            return handler

        return decorator

    def collection(
        self,
        name: str,
        model: type,
        *,
        access: Any = _REQUIRED,
        **options: Unpack[CollectionOptions],
    ) -> None:
        """Declare a model as a collection. ``MCP_COLLECTIONS`` releases its tools.

        :param name: Names it in the config, and begins the names of its tools.
        :param model: A mapped SQLAlchemy class. If its key may repeat, as in a database
            view, give the key in ``__mapper_args__`` and not as ``primary_key=True``,
            which reads take to be unique.
        :param access: One rule, or a dict with one each for ``read``, ``create``,
            ``update`` and ``delete``, where a missing key denies. Here a rule may also
            return a filter or a SQL condition.
        :param fields: The columns and hybrids to expose. Pass this or ``schema``.
        :param schema: A marshmallow schema, instead of ``fields``.
        :param writable: The fields that callers may write. Never a generated key, a
            computed column, a version or a discriminator. Any other key is written on
            ``create`` only.
        :param assign: A function of ``ctx`` that returns values for a new row. Callers
            can't write those fields. It is also called on an update, to learn which
            they are, so it should have no side effects. If it raises there, they are
            read from its source. Unless that spells out every key, no field can be
            written.
        :param field_access: Maps fields to a dict of their ``read`` and ``write``
            rules.
        :param relations: Maps relationships to the names of declared collections.
        :param search: The text fields that the argument ``search`` looks in.
        :param linkable: Maps many-to-many relations to the rule for the rows that
            callers may link and unlink.
        :param confirm: The operations whose changes a person must approve first.
        :param approver: Says who may approve them, as for :meth:`tool`.
        :param perform: Maps ``create``, ``update`` or ``delete`` to your own
            ``function(row, ctx)`` that does it. A ``ToolError`` refuses the write, and
            an exception of the app's own is ``internal``.
        :param before_write: Called with ``(row, operation, ctx)`` before the rule's
            last check. It may change the row, or raise.
        :param after_commit: Called with ``(row, operation, ctx)`` once the write is
            stored. A failure is only logged.
        :param description: The text that agents read. The default is the first
            paragraph of the model's docstring.
        """
        _require("collection", access=access)
        check_keys(options, CollectionOptions.__annotations__, "'mcp.collection'")
        declared = declare(
            "collections", _plain_str(name), model, access=access, **options
        )
        add_unique(
            self._declarations(options).collections, name, declared, "collections"
        )

    def global_(
        self,
        name: str,
        model: type,
        *,
        access: Any = _REQUIRED,
        **options: Unpack[CollectionOptions],
    ) -> None:
        """Like :meth:`collection`, for a one-row table. ``MCP_GLOBALS`` releases it.

        An empty table reads as the columns' defaults, with a version of 0. Its first
        update inserts one row, with the values from ``assign``, however many race.
        Hooks see the operation ``"update"`` either way.

        :param name: Names it in the config, and begins the names of its tools.
        :param model: A mapped SQLAlchemy class.
        :param access: One rule, or a dict with one each for ``read`` and ``update``.
        :param options: Those of :meth:`collection`, except ``search`` and ``linkable``.
        """
        _require("global_", access=access)
        check_keys(options, CollectionOptions.__annotations__, "'mcp.global_'")
        declared = declare("globals", _plain_str(name), model, access=access, **options)
        add_unique(self._declarations(options).globals, name, declared, "globals")

    def expose(
        self,
        name: str | None = None,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec | None = None,
        **options: Unpack[RouteOptions],
    ) -> Callable[[F], F]:
        """Declare a view or ``MethodView`` method as a tool, for ``MCP_ROUTES``.

        :param name: The tool's name. The default is the function's, or for a class
            ``<endpoint>_<method>``.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes. The default is ``routes:<name>:invoke``.
        :param method: The HTTP method, if the view has several.
        :param rule: The URL rule, if the view has several.
        :param query: The schema of the query string.
        :param body: The schema of the JSON body.
        :param form: The schema of the form data, or a WTForms class.
        :param infer: Whether to read those schemas from the view's API framework.
        :param prefill: Whether to read the form's current values from its page. By
            default they are read if the URL answers GET.
        :param form_page: The endpoint of the form's page, if that is at another URL.
        :param form_prefix: The prefix of the WTForms form to fill, if the view builds
            the class with several.
        :param path_values: A function of ``ctx`` that returns the path variables that
            the agent must not choose.
        :param result: A function that converts a 2xx or 3xx response to the tool's
            result. Or ``"file"`` for the response itself, or ``"link"`` for a link by
            which it is downloaded.
        :param output_schema: The schema that the view's JSON must match. A value from
            ``result`` is dumped through it.
        :param options: Those of :meth:`tool`, from ``title`` on.
        """
        _require("expose", access=access)

        def decorator(view: F) -> F:
            self._add_route(declare_route(view, name, access, scopes, options))
            return view

        return decorator

    def expose_endpoint(
        self,
        endpoint: str,
        name: str | None = None,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec | None = None,
        **options: Unpack[RouteOptions],
    ) -> None:
        """Like :meth:`expose`, for a view that you can't edit.

        :param endpoint: The view's endpoint, as ``url_for`` takes it.
        :param name: The tool's name. The default is made from the endpoint.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes. The default is ``routes:<name>:invoke``.
        :param options: Those of :meth:`expose`.
        """
        _require("expose_endpoint", access=access)
        self._add_route(declare_route(endpoint, name, access, scopes, options))

    def resource(
        self,
        uri: str,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec = _REQUIRED,
        name: str | None = None,
        description: str | None = None,
        mime_type: str | None = None,
        meta: Mapping[str, Any] | None = None,
        complete: Completers | None = None,
    ) -> Callable[[F], F]:
        """Register ``handler(args, ctx)`` as a resource.

        :param uri: A fixed URI, or an RFC 6570 template whose variables arrive in
            ``args``. Fixed URIs are tried first.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes: one, a list, or ``False`` for none.
        :param name: The name in the listing. The default is the function's.
        :param description: The text in the listing. The default is the docstring.
        :param mime_type: The type of the contents. The default depends on what the
            handler returns.
        :param meta: Sent as ``_meta``, in the listing and with the contents.
        :param complete: Maps the template's variables to ``function(prefix, ctx)``,
            which suggests values while the user types. The first 100 are sent. A third
            parameter gets a dict of the other values that the user has filled in, not
            validated.
        """
        _require("resource", access=access, scopes=scopes)

        def decorator(handler: F) -> F:
            declared = resource(
                handler,
                uri,
                declared_access(access, scopes, uri),
                name=_name(name, handler),
                description=description or docstring(handler),
                mime_type=mime_type,
                meta=meta,
                complete=complete,
            )
            add_unique(self._declarations().resources, uri, declared, "resources")
            return handler

        return decorator

    def prompt(
        self,
        name: str | None = None,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec = _REQUIRED,
        description: str | None = None,
        arguments: Any = None,
        complete: Completers | None = None,
    ) -> Callable[[F], F]:
        """Register ``handler(args, ctx)`` as a prompt.

        :param name: The default is the function's name.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes: one, a list, or ``False`` for none.
        :param description: The text in the listing. The default is the docstring.
        :param arguments: The schema of ``args``. The default is built from the
            function's type hints.
        :param complete: Maps arguments to ``function(prefix, ctx)``, which suggests
            values while the user types. See :meth:`resource`.
        """
        _require("prompt", access=access, scopes=scopes)

        def decorator(handler: F) -> F:
            named = _name(name, handler)
            declared = prompt(
                handler,
                named,
                declared_access(access, scopes, named),
                description=description or docstring(handler),
                arguments=arguments,
                complete=complete,
            )
            add_unique(self._declarations().prompts, named, declared, "prompts")
            return handler

        return decorator

    def prompts(
        self,
        name: str,
        *,
        access: Rule = _REQUIRED,
        scopes: ScopeSpec = _REQUIRED,
        list: Callable[[Context], Iterable[Mapping[str, Any]]],
        get: Callable[[str, dict[str, Any], Context], Any],
    ) -> None:
        """Register dynamic prompts, which ``list`` and ``get`` find on each request.

        If names collide, a declared prompt comes first, then the providers in order.

        :param name: Names the provider in logs and diagnostics.
        :param access: The access rule: ``True``, ``False`` or a function of ``ctx``.
        :param scopes: The required scopes: one, a list, or ``False`` for none.
        :param list: A function of ``ctx`` that returns the caller's prompts, as
            ``prompts/list`` shows them.
        :param get: A function of ``(name, args, ctx)`` that returns a prompt's
            messages, or ``None`` if it has no such prompt.
        """
        _require("prompts", access=access, scopes=scopes)
        provider = Provider(name, declared_access(access, scopes, name), list, get)
        add_unique(self._declarations().providers, name, provider, "prompt providers")

    def token_loader(
        self, function: Callable[[str], Principal | None]
    ) -> Callable[[str], Principal | None]:
        """Register the function that finds the caller of a bearer token.

        :param function: Takes the token, and returns a :class:`Principal`, or ``None``
            to reject it.
        """
        check_handler(function, "token_loader", "token")
        self._declarations().loaders.token = function
        return function

    def principal_loader(
        self, function: Callable[[], Principal | None]
    ) -> Callable[[], Principal | None]:
        """Register the function that finds the caller from the app's own login.

        :param function: Takes nothing, and returns a :class:`Principal` or ``None``. It
            runs after the app's ``before_request`` hooks.
        """
        check_handler(function, "principal_loader")
        self._declarations().loaders.principal = function
        return function

    def user_loader(
        self, function: Callable[[Principal], Any]
    ) -> Callable[[Principal], Any]:
        """Register the function that loads ``ctx.user``.

        :param function: Takes the :class:`Principal`, and returns the app's user or
            ``None``.
        """
        check_handler(function, "user_loader", "principal")
        self._declarations().loaders.user = function
        return function

    def tenant_loader(self, function: F) -> F:
        """Register the function that lists the organisations that a user is in.

        It runs on every request. A caller acts in one of them, which is ``ctx.tenant``.

        :param function: Takes the user, or the principal in an app with no user loader.
            Returns a dict of each tenant, a string, to the name that people see.
        """
        check_handler(function, "tenant_loader", "user")
        self._declarations().loaders.tenants = function
        return function

    def credential_loader(self, function: Callable[[Any], str]) -> Callable[[Any], str]:
        """Register a function that returns a user's credential, such as their hash.

        A sign-in connection ends when that changes. The default reads the user's
        ``password_hash``, ``hashed_password``, ``password`` or ``_password``.

        :param function: Takes the user, or the principal in an app with no user loader.
        """
        check_handler(function, "credential_loader", "user")
        self._declarations().loaders.credential = function
        return function

    def before_route(self, function: F) -> F:
        """Register a function to run first in each route tool's request.

        :param function: Takes ``ctx``. It can log the caller in as the view expects.
        """
        check_handler(function, "before_route", "ctx")
        self._declarations().before_route.append(function)
        return function

    def on_diagnostic(self, sink: Sink) -> Sink:
        """Register a function that receives the outcome of each call.

        :param sink: Takes a :class:`Diagnostic`.
        """
        self._declared.sinks.append(sink)
        return sink

    def task_runner(self, function: F) -> F:
        """Register the function that sends tasks to the app's own queue.

        :param function: Takes a task's id, and queues a call to :meth:`run_task` with
            it.
        """
        check_handler(function, "task_runner", "task_id")
        self._declared.task_runner = function
        return function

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

    def resource_updated(
        self, uri: str, *, tenant: str | EllipsisType | None = ...
    ) -> None:
        """Notify the subscribers who may read a resource that it has changed.

        :param uri: The URI exactly as subscribers named it, not a template.
        :param tenant: Whose subscribers to notify, or ``None`` for everyone's. The
            default is the current call's or URL's tenant, if there is one.
        """
        for endpoint in self._current_endpoints():
            notify_subscribers(endpoint, RESOURCES, uri.encode(), tenant)

    def prompts_changed(self, *, tenant: str | EllipsisType | None = ...) -> None:
        """Notify subscribers that the list of prompts has changed.

        :param tenant: As for :meth:`resource_updated`.
        """
        for endpoint in self._current_endpoints():
            notify_subscribers(endpoint, PROMPTS, b"", tenant)

    def run_task(self, task_id: str) -> None:
        """Run a queued task. Needs an app context. Running it twice does nothing.

        :param task_id: The id that the :meth:`task_runner` was given.
        """
        from .tasks.worker import run_task

        endpoint = self._endpoint_of(current_app)
        endpoint.resolve()

        if endpoint.tasks is None:
            raise ConfigurationError(
                "This app declares no tool with 'task=True'. A worker must create the"
                " same app as the web process does."
            )

        run_task(endpoint.tasks, task_id)

    def connections(
        self, user: Any = None, *, tenant: str | None = None
    ) -> list[Connection]:
        """Return connections and personal tokens, newest first. No rule is checked.

        :param user: Only those of this user: the app's object, or their principal's id.
        :param tenant: Only those in this tenant.
        """
        from .signin.connections import list_connections

        endpoint = endpoint_of(current_app)
        principal_id = _principal_id(endpoint, user, tenant)

        if not endpoint.settings.sign_in:
            return []

        return list_connections(endpoint, principal_id, tenant)

    def revoke_connections(
        self, user: Any = None, *, tenant: str | None = None, id: str | None = None
    ) -> int:
        """End the connections that match all that is given, and return how many.

        That includes personal tokens, and codes that have not been exchanged yet. No
        rule is checked.

        :param user: The app's user, or their principal's id.
        :param tenant: The tenant that they are in.
        :param id: A connection's id.
        """
        if user is None and tenant is None and id is None:
            raise ConfigurationError(
                "'revoke_connections' needs a 'user', a 'tenant' or an 'id'."
            )

        count = 0

        for endpoint in self._current_endpoints():
            if endpoint.settings.sign_in:
                from .signin.connections import revoke

                app = endpoint.app
                is_current = (
                    has_app_context() and current_app.extensions is app.extensions
                )

                with nullcontext() if is_current else app.app_context():
                    principal_id = _principal_id(endpoint, user, tenant, id)
                    count += revoke(endpoint, principal_id, tenant, id)

        return count

    def create_token(
        self,
        user: Any,
        *,
        name: str,
        scopes: str | Iterable[str],
        days: int = 30,
        tenant: str | None = None,
    ) -> str:
        """Return a new personal token, as for a service account. No rule is checked.

        :param user: The app's user, already committed, or their principal's id.
        :param name: What the token is listed as.
        :param scopes: What it may do. ``flask mcp scopes`` lists them.
        :param days: When it expires, from 1 to 365.
        :param tenant: One of the user's tenants. It is required if they have several.
        """
        from .signin.tokens import create_token

        if not (endpoint := endpoint_of(current_app)).settings.sign_in:
            raise ConfigurationError("'create_token' needs MCP_SIGN_IN.")

        principal = Principal(_principal_id(endpoint, user) or "", tenant=tenant)
        return create_token(endpoint, principal, name, scopes, days)

    def audit_records(
        self,
        user: Any = None,
        *,
        tenant: str | None = None,
        connection: str | None = None,
        before: str | None = None,
        limit: int = 100,
    ) -> list[AuditRecord]:
        """Return the records of ``MCP_AUDIT``, newest first. No rule is checked.

        :param user: Only those of this user: the app's object, or their principal's id.
        :param tenant: Only those in this tenant.
        :param connection: Only those of the connection with this id.
        :param before: Only those older than the record with this id, for the next page.
        :param limit: The most to return.
        """
        endpoint = endpoint_of(current_app)
        principal_id = _principal_id(endpoint, user, tenant, connection, before)

        if type(limit) is not int or limit < 0:
            raise ConfigurationError(f"The 'limit' must be a count, not {limit!r}.")

        if not endpoint.settings.tables:
            return []

        return read_audit(
            endpoint.tables,
            principal_id,
            limit,
            tenant=tenant,
            connection_id=connection,
            before=before,
            only_known=has_other_apps(endpoint.tables),
        )

    def test_client(self, app: Flask, principal: Principal | None = None) -> TestClient:
        """Return a client for the app's tests.

        :param app: An app that this extension was initialized on.
        :param principal: The caller, with their ``tenant`` if they have several. The
            default is anonymous.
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
        from .workloads import WorkloadPort

        return WorkloadPort(self._endpoint_of(app), workload)

    def workload_server(self, app: Flask, workload: Workload) -> WorkloadServer:
        """Return an MCP server with every tool that opts in to workloads.

        :param app: An app that this extension was initialized on.
        :param workload: The job, and the callbacks that authorize it.
        """
        from .workloads import WorkloadServer

        return WorkloadServer(self._endpoint_of(app), workload)

    def _add_route(self, declared: RouteDeclaration) -> None:
        self._declarations(declared.options).routes.append(declared)

        if declared.options.get("result") == "link":
            self._declared.has_links = True
            self._enable_files()

    def _declarations(self, options: Mapping[str, Any] | None = None) -> Declarations:
        """:param options: Those of the declaration that is about to be added."""
        if self._declared.in_use:
            raise ConfigurationError(
                "The MCP catalog is already in use, so this would not be applied"
                " consistently. Declare everything before the first request."
            )

        if options and options.get("confirm"):
            from .approvals.service import Approvals

            self._declared.approvals = Approvals()

        return self._declared

    def _enable_tasks(self) -> None:
        from .tasks.methods import TaskService

        for endpoint in self._endpoints:
            endpoint.tasks = endpoint.tasks or TaskService(endpoint)
            endpoint.tables.enable()

    def _enable_files(self) -> None:
        for endpoint in self._endpoints:
            if self._declared.has_links or endpoint.settings.moves_files:
                from .files.service import Files

                endpoint.files = endpoint.files or Files(endpoint)
                endpoint.tables.enable()

    def _endpoint_of(self, app: Flask) -> Endpoint:
        endpoint = endpoint_of(app)

        if endpoint not in self._endpoints:
            raise ConfigurationError(f"The app {app.name!r} has another QuestpieMCP.")

        return endpoint

    def _current_endpoints(self) -> list[Endpoint]:
        """Return the current app's endpoint, or every app's outside an app context."""
        current = has_app_context() and current_app.extensions.get(EXTENSION_KEY)
        return [each for each in self._endpoints if each is current] or [
            *self._endpoints
        ]


def _require(method: str, **options: object) -> None:
    """Raise unless these arguments were passed. Access has no default."""
    if any(value is _REQUIRED for value in options.values()):
        example = "access=authenticated" + (", scopes=False" * ("scopes" in options))
        raise ConfigurationError(
            f"'mcp.{method}' must state {' and '.join(map(repr, options))}, such as"
            f" {example}."
        )


def _name(name: str | None, handler: object) -> str:
    return getattr(handler, "__name__", "") if name is None else _plain_str(name)


def _plain_str(name: str) -> str:
    """Return a plain ``str`` for a subclass. Any other type is rejected later."""
    return str.__str__(name) if isinstance(name, str) else name


def _principal_id(endpoint: Endpoint, user: Any, *others: object) -> str | None:
    """Return the id of an admin method's ``user``, and check its other filters."""
    for each in others:
        if not isinstance(each, str | None):
            raise ConfigurationError(
                f"A tenant or an id must be a string, not {type(each).__name__}."
            )

    if user is None:
        return None

    from .signin.connections import principal_id_of

    return principal_id_of(endpoint, user)


@dataclass
class Declarations:
    """Everything declared on one extension, shared by all of its apps."""

    tools: dict[str, Tool] = field(default_factory=dict)
    collections: dict[str, Declaration] = field(default_factory=dict)
    globals: dict[str, Declaration] = field(default_factory=dict)
    routes: list[RouteDeclaration] = field(default_factory=list)
    resources: dict[str, Resource] = field(default_factory=dict)
    prompts: dict[str, Prompt] = field(default_factory=dict)
    providers: dict[str, Provider] = field(default_factory=dict)
    loaders: Loaders = field(default_factory=Loaders)
    before_route: list[Callable[[Context], object]] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)
    #: Those of the tools that may run as tasks.
    tasks: dict[str, TaskTool] = field(default_factory=dict)
    task_runner: Callable[[str], object] | None = None
    #: ``None`` unless something is declared with ``confirm``.
    approvals: Approvals | None = None
    #: Changes made through tool handles before there was an app. Applied to every app.
    initial_flags: dict[str, str] = field(default_factory=dict)
    #: Whether a route gives a link as its result.
    has_links: bool = False
    in_use: bool = False
