"""Submit a WTForms form as a browser does: get it, fill it in, and post it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.test import encode_multipart

from ...context import Context
from ...errors import ConfigurationError, ToolError
from ...schema.coercion import Path, Problems
from ...schema.input_problems import input_error
from ...schema.wtforms import WTFormsAdapter
from ...schema.wtforms.form_submission import Submission
from ...schema.wtforms.html_inputs import with_html_inputs
from ...schema.wtforms.shown_form import ShownForm
from .form_watch import FormWatch, watch_class
from .prefill_redaction import Redactor
from .rejection_warnings import warn_of_missing_form
from .route_dispatch import Dispatcher
from .route_environ import FORM, PREFER_HTML, RouteRequest, url_encoded
from .route_options import RouteOptions
from .route_responses import RouteResponse, raise_for_status
from .url_rules import View, rule_for_get


class FormPoster:
    def __init__(
        self, name: str, view: View, options: RouteOptions, dispatcher: Dispatcher
    ) -> None:
        self._name = name
        self._dispatcher = dispatcher
        self._prefix = prefix = options.get("form_prefix")
        prefill, get_rule = options.get("prefill"), rule_for_get(view.rule)

        if prefix and prefix[-1] not in "-_;:/.":  # As WTForms does.
            self._prefix = f"{prefix}-"

        if view.method == "GET":
            get_rule = None

        if prefill and get_rule is None:
            raise ConfigurationError(
                f"{name!r} has 'prefill=True', but no GET of {view.rule.rule!r} comes"
                " before its request. Remove the option."
            )

        if prefill is None:
            prefill = get_rule is not None and get_rule.endpoint == view.rule.endpoint

        self._prefill = prefill
        self._has_result_function = callable(options.get("result"))
        self._get_rule = None if get_rule is view.rule else get_rule
        where = f"The form of {name!r}"
        self.adapter = WTFormsAdapter(options["form"], where, prefill)
        watch_class(options["form"])

    def submit(
        self, sent: RouteRequest, arguments: dict[str, Any], path: Path, ctx: Context
    ) -> RouteResponse:
        """:param path: Where the form's arguments are among the tool's."""
        sent = replace(sent, accept=PREFER_HTML)
        shown, prefix = None, self._prefix

        if self._prefill:
            shown, cookies = self._get(sent, ctx)
            sent, prefix = replace(sent, cookies=cookies), shown.prefix

        submission = Submission(
            self.adapter.group,
            arguments,
            shown=shown,
            prefix=prefix or "",
            partial=self._prefill,
        )
        _raise_problems(submission.problems, path)
        redactor = Redactor(shown, [arguments, _url_values(sent)])
        sent = _with_data(sent, submission.data)
        watch = FormWatch(self._name, self.adapter, prefix, is_prefill=False)
        response = self._dispatcher.send(self._name, sent, ctx, watch)

        if response.status_code < 400 or response.status_code in (400, 422):
            _raise_problems([(at, redactor.text(t)) for at, t in watch.errors], path)

        response.flashes = redactor.flashes(response.flashes)

        if response.location and not self._has_result_function:
            response.location = redactor.url(response.location)

        return response

    def _get(
        self, sent: RouteRequest, ctx: Context
    ) -> tuple[ShownForm, dict[str, str]]:
        """Return the form as the view shows it, and the cookies that it set."""
        watch = FormWatch(self._name, self.adapter, self._prefix, is_prefill=True)
        rule = self._get_rule or sent.rule
        get = replace(sent, method="GET", rule=rule, max_file_bytes=None)
        page = self._dispatcher.send(self._name, get, ctx, watch)
        raise_for_status(page)

        if page.status_code == 200 and watch.shown is not None:
            charset = page.mimetype_params.get("charset", "utf-8")
            html = "" if page.is_json else page.get_data().decode(charset, "replace")
            return with_html_inputs(watch.shown, html), watch.cookies

        if page.status_code < 300:
            warn_of_missing_form(self._name, ctx)

        flashes = Redactor(watch.shown, _url_values(sent)).flashes(page.flashes)
        texts = [text for _, text in flashes]
        raise ToolError(
            " ".join(["The form is not available, so nothing was sent.", *texts])
        )


def _url_values(sent: RouteRequest) -> list[str]:
    return [*sent.path.split("/"), *(value for _, value in parse_qsl(sent.query))]


def _raise_problems(problems: Problems, path: Path) -> None:
    if problems:
        raise input_error(((*path, *at), text) for at, text in problems)


def _with_data(sent: RouteRequest, data: MultiDict[str, Any]) -> RouteRequest:
    if any(isinstance(value, FileStorage) for _, value in data.items(multi=True)):
        parts = MultiDict((key, _as_part(v)) for key, v in data.items(multi=True))
        boundary, body = encode_multipart(parts)
        return replace(
            sent, content=(f"multipart/form-data; boundary={boundary}", body)
        )

    encoded = url_encoded(data.to_dict(flat=False))

    if sent.method == "GET":
        return replace(sent, query="&".join(filter(None, [sent.query, encoded])))

    return replace(sent, content=(FORM, encoded.encode()))


def _as_part(value: str | FileStorage) -> str | FileStorage:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()

    # As browsers escape it, and Werkzeug reads it back.
    value.filename = (value.filename or "").replace('"', "%22")
    return value
