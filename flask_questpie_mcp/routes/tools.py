"""Build each released route into a tool that calls its view."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flask import Flask

from ..auth.rules import Access
from ..auth.tenants import SAMPLE_TENANT
from ..config import Settings
from ..context import Context, files_of
from ..db.session import Database
from ..errors import ConfigurationError, failure, logger, suggest
from ..handlers.apps import with_view
from ..handlers.tools import (
    ToolOptions,
    check_tool_options,
    tool_definition,
    workload_policy,
)
from ..operation import Arguments, Operation, Tool
from ..release import Entry, Scopes, add_unique
from ..schema import adapt, is_form_class
from ..schema.nodes import open_objects
from ..schema.uploads import MultipartAdapter, takes_files
from ..store.memory import Store
from .arguments import ArgumentLayout, RequestParts
from .declare import RouteDeclaration
from .dispatch import (
    JSON,
    PREFER_JSON,
    Content,
    Dispatcher,
    Hook,
    Misrouted,
    RouteRequest,
    Send,
    form_content,
    url_encoded,
)
from .frameworks import (
    declared_schemas,
    inferred_schemas,
    inferred_variables,
    reads_form,
    view_description,
)
from .responses import read_response, render_response, warn_of_bare_400
from .urls import (
    View,
    choose_builder,
    find_view,
    invalid_path,
    path_builders,
    path_fields,
)


def route_tools(
    app: Flask,
    declarations: Iterable[RouteDeclaration],
    settings: Settings,
    database: Database,
    store: Store,
    before_route: Sequence[Hook],
) -> tuple[list[Tool], list[str]]:
    """Return the released routes' tools, and the names of all the app's routes."""
    entries = settings.release.entries["routes"]
    found: dict[str, tuple[RouteDeclaration, View]] = {}
    elsewhere: list[RouteDeclaration] = []

    for declared in declarations:
        if (view := find_view(app, declared)) is None:
            elsewhere.append(declared)
            continue

        name = declared.name or view.default_name(declared.target)
        add_unique(found, name, (declared, view), "routes")

    for declared in elsewhere:
        if declared.label in entries and declared.label not in found:
            raise _not_routed(app, declared)

    released = [n for n in found if n in entries and entries[n].operations]

    if not released:
        return [], list(found)

    dispatcher = Dispatcher(app, database, tuple(before_route))
    tools = [
        _Route(n, *found[n], dispatcher, settings, store).tool(entries[n])
        for n in released
    ]
    return tools, list(found)


def _not_routed(app: Flask, declared: RouteDeclaration) -> ConfigurationError:
    if isinstance(declared.target, str):
        return ConfigurationError(
            f"The app has no endpoint {declared.target!r} to expose."
            f"{suggest(declared.target, app.view_functions)}"
        )

    return ConfigurationError(
        f"No route of the app leads to {declared.label!r}. Register its blueprint. If"
        " one of its decorators lacks 'functools.wraps', use 'mcp.expose_endpoint'."
    )


class _Route:
    def __init__(
        self,
        name: str,
        declared: RouteDeclaration,
        view: View,
        dispatcher: Dispatcher,
        settings: Settings,
        store: Store,
    ) -> None:
        self._name = name
        self._declared = declared
        self._view = view
        self._dispatcher = dispatcher
        self._builders = path_builders(view.rule)
        self._variables = path_fields(self._builders)
        self._path_values = declared.options.get("path_values")
        self._tenant_values = partial(
            self._builders[-1].tenant_values, dispatcher.app, settings
        )
        self._tenant_variables = tuple(self._tenant_values(SAMPLE_TENANT))
        result = declared.options.get("result")
        self._gives_link = result == "link"
        self._result = "file" if result == "link" else result
        self._max_file_bytes = settings.max_output_bytes if result == "file" else None
        self._poster = None
        schemas = declared_schemas(view.function)

        if declared.options.get("infer"):
            stated = any(declared.options.get(k) is not None for k in ("body", "form"))
            schemas |= inferred_schemas(dispatcher.app, view, has_body=stated)
            self._variables = inferred_variables(view, self._variables)

        if (query := declared.options.get("query")) is not None:
            schemas["query"] = [query]

        if (body := declared.options.get("body")) is not None:
            schemas.update(body=[body], form=[], files=[])
        elif (form := declared.options.get("form")) is not None:
            has_own = "form" in schemas or "files" in schemas
            is_api = has_own or reads_form(dispatcher.app, view, form)

            # A framework reads its form as it reads a query, and not as a browser's.
            if is_form_class(form) or not (is_api or view.method == "GET"):
                from .forms.submit import FormPoster

                self._poster = FormPoster(
                    name, view, declared.options, dispatcher, store
                )
                form = self._poster.adapter

            schemas.update(body=[], form=[form], files=[])

        if schemas.get("files"):
            read = partial(adapt, where=f"The form of {name!r}", for_view=True)
            forms, files = ([*map(read, schemas.get(k, ()))] for k in ("form", "files"))
            schemas["form"] = [MultipartAdapter(forms, files)]

        bodies = [*schemas.get("body", ()), *schemas.get("form", ())]

        if len(bodies) > 1:
            raise ConfigurationError(
                f"The view of {name!r} declares several bodies. State one, with 'body='"
                " or 'form='."
            )

        self._layout = ArgumentLayout(
            name,
            self._variables,
            schemas.get("query", ()),
            bodies[0] if bodies else None,
            as_json=not schemas.get("form"),
        )

        if view.method == "GET" and takes_files(self._layout.json_schema()):
            raise ConfigurationError(f"{name!r} takes a file, which GET can't carry.")

        if self._gives_link and view.method != "GET":
            raise ConfigurationError(
                f"result='link' of {name!r} needs a GET route, since a link may be"
                " opened many times."
            )

    def tool(self, entry: Entry) -> Tool:
        name, declared = self._name, self._declared
        description = (
            entry.description
            or declared.options.get("description")
            or view_description(self._view)
        )
        options = declared.options | {"description": description}
        check_tool_options(name, options)
        default = declared.scopes or Scopes.default(f"routes:{name}:invoke")
        output = declared.output
        definition = tool_definition(
            name,
            _with_defaults(name, options),
            self._layout.json_schema(),
            output.json_schema if output else None,
        )

        def definition_for(ctx: Context) -> Mapping[str, Any]:
            schema = self._layout.json_schema(self._fixed_in_listing(ctx))
            return definition | {"inputSchema": open_objects(schema)}

        tool = Tool(
            operation=Operation(
                name=name,
                access=Access(
                    declared.access,
                    entry.scopes.get("execute", default),
                    entry.operations["execute"],
                ),
                normalize=self._layout.normalize,
                load=self._load,
                handler=self._call,
                render=partial(render_response, output=output),
                read_only=bool(options.get("read_only")),
                timeout_ms=options.get("timeout_ms"),
                confirm=bool(options.get("confirm")),
                approver=options.get("approver"),
                workload=entry.workload.get("execute", workload_policy(name, options)),
            ),
            definition=definition,
            definition_for=definition_for
            if self._path_values or self._tenant_variables
            else None,
            kind="route",
            entity=name,
            gives_link=self._gives_link,
        )
        return with_view(tool, options.get("ui"))

    def _fixed(self, ctx: Context) -> Mapping[str, Any]:
        """Return the path variables that the app fills for this caller."""
        fixed: dict[str, Any] = dict.fromkeys(self._tenant_variables)

        if fixed and ctx.tenant is not None:
            fixed |= self._tenant_values(ctx.tenant)

        if self._path_values is not None:
            fixed.update(self._path_values(ctx))

        for key in fixed:
            # A typo here would leave the real variable for the caller to choose.
            if key not in self._variables:
                raise ConfigurationError(
                    f"'path_values' of {self._name!r} gave {key!r}, which is not in"
                    f" {self._view.rule.rule!r}.{suggest(key, self._variables)}"
                )

        return fixed

    def _fixed_in_listing(self, ctx: Context) -> Mapping[str, Any]:
        try:
            return self._fixed(ctx)
        except Exception:
            # One failing route must not break the whole listing.
            logger.exception(
                "'path_values' of %r raised (correlation id %s).",
                self._name,
                ctx.correlation_id,
            )
            return self._variables

    def _load(
        self, given: Arguments, ctx: Context
    ) -> tuple[RequestParts, Mapping[str, Any]]:
        fixed = self._fixed(ctx)

        if any(value is None for value in fixed.values()):
            raise failure("access_denied")

        return self._layout.split(given, fixed), fixed

    def _call(
        self, loaded: tuple[RequestParts, Mapping[str, Any]], ctx: Context
    ) -> Any:
        parts, fixed = loaded
        method = self._view.method
        builder = choose_builder(self._builders, method, {**parts.path, **fixed})
        domain, path = builder.build(parts.path, fixed)
        sent = RouteRequest(
            builder.rule,
            method,
            domain,
            path,
            url_encoded(parts.query),
            self._content(parts, ctx),
            accept="*/*" if self._result == "file" else PREFER_JSON,
            max_file_bytes=self._max_file_bytes,
        )

        if not self._gives_link:
            return self._request(sent, parts, fixed, ctx)

        def download(send: Send) -> None:
            self._request(replace(sent, send=send), parts, fixed, ctx)

        return files_of(ctx).link_or_run(ctx, self._name, download)

    def _request(
        self,
        sent: RouteRequest,
        parts: RequestParts,
        fixed: Mapping[str, Any],
        ctx: Context,
    ) -> Any:
        poster = self._poster

        try:
            if poster is None:
                response = self._dispatcher.send(self._name, sent, ctx)
            else:
                response = poster.submit(
                    sent, parts, fixed, self._layout.body_path, ctx
                )
        except Misrouted:
            if parts.path:
                raise invalid_path(", ".join(parts.path)) from None

            raise ConfigurationError(
                f"The path of {self._name!r} leads to another of the app's routes."
            ) from None

        warn = partial(warn_of_bare_400, self._name, ctx, self._layout.content)
        value = read_response(response, self._result, warn, sent.method, bool(poster))

        if sent.send is not None:
            sent.send(response.headers, response.get_data())

        return value

    def _content(self, parts: RequestParts, ctx: Context) -> Content | None:
        if self._layout.content is None or self._poster is not None:
            return None

        if self._layout.content == "body":
            return JSON, json.dumps(parts.body).encode()

        return form_content(self._layout.with_files(parts.body), ctx)


def _with_defaults(name: str, options: ToolOptions) -> ToolOptions:
    """Add a title, and the hints that a client would assume. Directories need them."""
    stated = options.copy()
    stated["title"] = options.get("title") or name.replace("_", " ").capitalize()
    stated["read_only"] = read_only = bool(options.get("read_only"))
    stated["open_world"] = options.get("open_world") is not False

    if options.get("destructive") is None:
        stated["destructive"] = not read_only

    return stated
