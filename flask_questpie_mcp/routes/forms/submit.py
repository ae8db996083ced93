"""Get a form's page, fill the form in and post it, as its user would.

A view stores all that it is posted, so a call must post the fields that it doesn't name
too, with their stored values. Those come from a GET of the form's page, called the
prefill. WTForms classes and forms that are written by hand take the same steps in
:meth:`FormPoster.submit`, and differ only in their ``Filling``.

What must stay true:

- If the page doesn't show which form to post, or a value to keep, nothing is posted.
- The prefill's view stores nothing. The guard turns its commits into rollbacks.
- No other call posts to the URL between a call's GET and its post, or each would undo
  the other's change. The URL is locked in the store, and on the host too, since the
  store may not be shared.
- A prefilled value reaches the view, and not the caller. :class:`Redactor` masks it in
  the errors, flashes and redirect that come back.

A :class:`FormWatch` follows the form through one request, the page's or the post's. For
WTForms, that means finding the instance of the class that the view builds.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from itertools import islice
from tempfile import gettempdir
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, parse_qsl, quote, unquote, unquote_plus, urljoin
from weakref import WeakSet

from flask import Flask, current_app, has_request_context, request
from werkzeug.datastructures import MultiDict

from ...compat import form_prefix, wrap_form_process
from ...context import Context
from ...errors import ConfigurationError, ToolError, suggest
from ...schema import adapt, is_form_class
from ...schema.coercion import MAX_PROBLEMS, Path, Problems, input_error
from ...store.memory import Store
from ...subrequest import SkipHooks
from ..arguments import RequestParts
from ..declare import RouteOptions
from ..dispatch import (
    FORM_KEY,
    PREFER_HTML,
    Dispatcher,
    RouteRequest,
    form_content,
    url_encoded,
)
from ..responses import RouteResponse, raise_for_status, warn_of_missing_form
from ..urls import (
    PathBuilder,
    View,
    choose_builder,
    path_builders,
    rule_for_get,
    views_of,
)
from .pages import Filling, HTMLFilling, HTMLFormAdapter, PageForm, read_forms

if TYPE_CHECKING:
    from .wtforms import ShownForm, Submission, WTFormsAdapter


#: How long a call waits for another that is posting to its URL, and how often it looks.
_MAX_WAIT_SECONDS = 5
_POLL_SECONDS = 0.02
#: A shorter value would be found in ordinary words and numbers.
_MIN_MASKED_LENGTH = 3
_MASK = "[...]"
#: A value in a URL's query string, a segment of its path, or its fragment.
_URL_PART = re.compile(r"(?<==)[^&#]+|(?:^|(?<=[/#]))[^/?#]+")


class FormPoster:
    def __init__(
        self,
        name: str,
        view: View,
        options: RouteOptions,
        dispatcher: Dispatcher,
        store: Store,
    ) -> None:
        self._name = name
        self._dispatcher = dispatcher
        self._store = store
        self._prefix = prefix = options.get("form_prefix")

        if prefix and prefix[-1] not in "-_;:/.":  # As WTForms does.
            self._prefix = f"{prefix}-"

        self._page = _page_builders(name, view, options, dispatcher.app)
        self._is_page_stated = bool(options.get("prefill") or options.get("form_page"))
        self._has_result_function = callable(options.get("result"))
        spec, where = options["form"], f"The form of {name!r}"
        prefilled = bool(self._page)
        self._class: WTFormsAdapter | None = None
        self.adapter: HTMLFormAdapter | WTFormsAdapter

        if is_form_class(spec):
            from . import wtforms

            self.adapter = self._class = wtforms.WTFormsAdapter(spec, where, prefilled)
            watch_class(spec)
        else:
            self.adapter = HTMLFormAdapter(adapt(spec, where, for_view=True), prefilled)

        self._arguments = set(self.adapter.describe("load").get("properties", ()))

    def submit(
        self,
        sent: RouteRequest,
        parts: RequestParts,
        fixed: Mapping[str, Any],
        path: Path,
        ctx: Context,
    ) -> RouteResponse:
        """Post the form, and raise its errors.

        :param fixed: The path variables that the app chose.
        :param path: Where the form's arguments are among the tool's.
        """
        arguments = parts.body

        if self._class is not None:
            sent = replace(sent, accept=PREFER_HTML)

        if not self._page:
            return self._post(sent, arguments, self._fill(arguments), path, ctx)

        builder = choose_builder(self._page, "GET", {**parts.path, **fixed})
        domain, page_path = builder.build(parts.path, fixed)
        get = RouteRequest(
            builder.rule, "GET", domain, page_path, sent.query, accept=PREFER_HTML
        )

        with self._turn(sent, ctx):
            watch = FormWatch(self._name, True, self._class, self._prefix)
            page = self._dispatcher.send(self._name, get, ctx, watch)
            raise_for_status(page)
            sent = replace(sent, cookies=watch.cookies)

            is_own_view = get.rule.endpoint == sent.rule.endpoint

            if filling := self._fill_page(page, watch, sent, arguments, is_own_view):
                return self._post(sent, arguments, filling, path, ctx)

            # A list or an API may share its URL with a view that adds to it.
            is_unrelated = not is_own_view or (page.is_json and self._class is None)
            # A URL with variables may be a record's, whose other fields would be lost.
            needs_values = bool(sent.rule.arguments) and not (
                page.is_json or self._arguments <= arguments.keys()
            )

            if page.status_code == 200 and is_unrelated and not self._is_page_stated:
                # Only a WTForms form can be given its values by the view.
                if self._class is not None or not needs_values:
                    with suppress(BlankForm):
                        filling = self._fill(arguments)
                        return self._post(
                            sent, arguments, filling, path, ctx, needs_values
                        )

        if page.status_code < 300:
            warn_of_missing_form(self._name, ctx)

        shown = (
            v for form in watch.shown for f in form.fields.values() for v in f.values
        )
        flashes = Redactor(shown, _url_values(sent)).flashes(page.flashes)
        texts = [text for _, text in flashes]
        raise ToolError(
            " ".join(["The form is not available, so nothing was sent.", *texts])
        )

    def _turn(self, sent: RouteRequest, ctx: Context) -> ExitStack:
        """Keep other calls from the URL, or each would undo the other's change."""
        url = f"{current_app.root_path} {request.host} {sent.domain} {sent.path}"
        key = sha256(url.encode()).hexdigest()
        until = monotonic() + _MAX_WAIT_SECONDS

        while (held := self._try_lock(key)) is None:
            # The call that is posting may need this one's connection.
            with self._dispatcher.database.suspend_session():
                ctx.signal.wait(_POLL_SECONDS)

            ctx.signal.check()

            if monotonic() > until:
                raise ToolError(
                    "Another call is posting this form. Nothing was sent: try again.",
                    "conflict",
                )

        return held

    def _try_lock(self, key: str) -> ExitStack | None:
        """Lock a key in the store, and on the host, as the store may not be shared."""
        if (release := self._store.acquire(f"form:{key}", 1)) is None:
            return None

        with ExitStack() as held:
            held.callback(release)

            if (file := _lock_file()) is not None:
                from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, lockf

                byte = int(key[:7], 16)

                try:
                    lockf(file, LOCK_EX | LOCK_NB, 1, byte)
                except (BlockingIOError, PermissionError):
                    return None

                held.callback(lockf, file, LOCK_UN, 1, byte)

            return held.pop_all()

    def _fill(
        self,
        arguments: dict[str, Any],
        page: PageForm | None = None,
        built: Sequence[ShownForm] = (),
    ) -> Filling:
        """:param built: Each WTForms instance that the page's view built."""
        if isinstance(self.adapter, HTMLFormAdapter):
            return HTMLFilling(self.adapter, arguments, page)

        from .wtforms import Submission

        # A list may have an instance for each of its rows.
        if page is not None and len(built) > 1:
            built = sorted(built, key=lambda each: -each.differences(page))

        return Submission(
            self.adapter.group,
            arguments,
            shown=built[-1] if built else None,
            page=page,
            prefix=self._prefix or "",
            partial=bool(built),
        )

    def _fill_page(
        self,
        page: RouteResponse,
        watch: FormWatch,
        sent: RouteRequest,
        arguments: dict[str, Any],
        is_own_view: bool,
    ) -> Filling | None:
        """Fill in the page's form for this request, if it has one."""
        if page.status_code != 200 or (self._class is not None and not watch.shown):
            return None

        charset = page.mimetype_params.get("charset", "utf-8")
        html = "" if page.is_json else page.get_data().decode(charset, "replace")
        target = urljoin(watch.url, quote(request.root_path + sent.path))
        forms = read_forms(html, watch.url, target)

        # Flask-WTF's check is passed by other means.
        for form in forms:
            form.inputs.pop(current_app.config.get("WTF_CSRF_FIELD_NAME", ""), None)

        names = watch.shown[-1].inputs() if watch.shown else self._arguments
        best: Sequence[PageForm | None] = _best_forms(forms, {*names})

        if watch.shown and not (names and best):
            best = _forms_of_class(forms, {*names}, is_own_view)

        if not best:
            return None

        filled = [self._fill(arguments, each, watch.shown) for each in best]
        first, *others = [each for each in filled if not each.problems] or filled[:1]

        if any(_outcome(each) != _outcome(first) for each in others):
            raise ToolError(
                "The page has several forms that fit this call, so nothing was sent."
                " Give a field that tells them apart. If the tool has none, the app"
                " must add it to 'form='."
            )

        return first

    def _post(
        self,
        sent: RouteRequest,
        arguments: dict[str, Any],
        filling: Any,
        path: Path,
        ctx: Context,
        needs_values: bool = False,
    ) -> RouteResponse:
        _raise_problems(filling.problems, path)
        redactor = Redactor(filling.prefilled(), [arguments, _url_values(sent)])
        watch = FormWatch(self._name, False)

        if self._class is not None:
            prefix = filling.shown.prefix if filling.shown else self._prefix
            watch = FormWatch(
                self._name, False, self._class, prefix, filling, needs_values
            )

        sent = _with(sent, filling, ctx)
        response = self._dispatcher.send(self._name, sent, ctx, watch)

        if response.status_code < 400 or response.status_code in (400, 422):
            _raise_problems([(at, redactor.text(t)) for at, t in watch.errors], path)

        response.flashes = redactor.flashes(response.flashes)

        if response.location and not self._has_result_function:
            response.location = redactor.url(response.location)

        return response


@cache
def _lock_file() -> int | None:
    """Return an empty file whose bytes this user's processes lock, if one can be had.

    It stays open, since closing it would end every lock that the process holds.
    """
    if sys.platform != "win32":
        with suppress(OSError):
            path = os.path.join(gettempdir(), f"questpie-mcp-{os.geteuid()}.lock")
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            return file if os.fstat(file).st_uid == os.geteuid() else None

    return None


def _page_builders(
    name: str, view: View, options: RouteOptions, app: Flask
) -> list[PathBuilder]:
    """Return the builders of the URL of the form's page, if there is one to get."""
    prefill, endpoint = options.get("prefill"), options.get("form_page")

    if prefill is False:
        return []

    if endpoint is not None:
        variables = PathBuilder(view.rule).converters.keys()
        pages = [
            path_builders(each.rule)
            for each in views_of(app, endpoint)
            if each.method == "GET"
        ]
        pages = [each for each in pages if each[-1].converters.keys() <= variables]

        if not pages:
            raise ConfigurationError(
                f"'form_page' of {name!r} must be an endpoint that answers GET, with no"
                f" variable that {view.rule.rule!r} lacks."
                f"{suggest(endpoint, app.view_functions.keys() - {endpoint})}"
            )

        return max(pages, key=lambda each: len(each[-1].converters))

    rule = None if view.method == "GET" else rule_for_get(view.rule)

    if prefill and rule is None:
        raise ConfigurationError(
            f"{name!r} has 'prefill=True', but no GET of {view.rule.rule!r} comes"
            " before its request. Give the page's endpoint as 'form_page='."
        )

    return [] if rule is None else path_builders(rule)


def _best_forms(forms: list[PageForm], names: set[str]) -> list[PageForm]:
    """Return the forms that submit to the route, and have the most of its fields."""
    # One with no method is posted by a script, or else is a search box.
    ranks = [
        ((len(names & each.inputs.keys()), each.method), each)
        for each in forms
        if each.is_target
        and (each.method == "post" or (not each.method and _has_most(each, names)))
    ]
    best = max((rank for rank, _ in ranks), default=None)
    return [each for rank, each in ranks if rank == best and (rank[0] or not names)]


def _forms_of_class(
    forms: list[PageForm], names: set[str], is_own_view: bool
) -> Sequence[PageForm | None]:
    """Return what shows a WTForms form, if nothing that submits to the route does.

    ``None`` stands for a page that leaves the form to a script.
    """
    alike = [each for each in forms if each.method != "get" and _has_most(each, names)]

    # Another view's form with another action may be another record's.
    if alike:
        return alike if is_own_view or alike[0] is forms[-1] else []

    # If a form lacks every field, none can be set. Its other inputs may not be ours.
    is_shown = any(each.is_target and each.method == "post" for each in forms)
    return [PageForm() if is_shown else None]


def _has_most(form: PageForm, names: set[str]) -> bool:
    return 2 * len(names & form.inputs.keys()) > len(names)


def _outcome(filling: Filling) -> tuple[str, dict[str, list[Any]]]:
    texts = {
        name: [each for each in values if isinstance(each, str)]
        for name, values in filling.data.lists()
    }
    return filling.page.query if filling.page else "", texts


def _url_values(sent: RouteRequest) -> list[str]:
    return [*sent.path.split("/"), *(value for _, value in parse_qsl(sent.query))]


def _raise_problems(problems: Problems, path: Path) -> None:
    if problems:
        raise input_error(((*path, *at), text) for at, text in problems)


def _with(sent: RouteRequest, filling: Filling, ctx: Context) -> RouteRequest:
    data = filling.data.to_dict(flat=False)

    if filling.page is not None:
        query = parse_qs(filling.page.query, True) | parse_qs(sent.query, True)
        sent = replace(sent, query=url_encoded(query))

    if sent.method == "GET":
        query_string = "&".join(filter(None, [sent.query, url_encoded(data)]))
        return replace(sent, query=query_string)

    return replace(sent, content=form_content(data, ctx))


class Redactor:
    """Removes a form's prefilled values from the text that its view sends back.

    Only a value quoted as it is can be found, and not one that the view has rewritten.

    :param sent: What the caller sent, as JSON. That is never masked, or a view that
        repeats its input would confirm guesses.
    """

    def __init__(self, prefilled: Iterable[str], sent: Any) -> None:
        self._sent = set(_texts(sent))
        texts = {each.strip() for each in prefilled} - self._sent
        self._prefilled = {each for each in texts if len(each) >= _MIN_MASKED_LENGTH}

    def text(self, message: str) -> str:
        quoted = {text for text in self._prefilled if text in message}

        if not quoted:
            return message

        echoed = [s for s in self._sent if any(q in s for q in quoted) and s in message]
        options = "|".join(map(re.escape, sorted([*quoted, *echoed], key=len)[::-1]))
        return re.sub(
            rf"(?<!\w)(?:{options})(?!\w)",
            lambda found: _MASK if found[0] in quoted else found[0],
            message,
        )

    def flashes(self, flashes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(category, self.text(text)) for category, text in flashes]

    def url(self, location: str) -> str:
        if unquote(location) in self._prefilled:
            return _MASK

        def mask(found: re.Match[str]) -> str:
            spellings = (unquote(found[0]), unquote_plus(found[0]))
            return found[0] if self._prefilled.isdisjoint(spellings) else _MASK

        return _URL_PART.sub(mask, location)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif value is not None:
        yield str(value).strip()


_watched: WeakSet[Any] = WeakSet()


class BlankForm(SkipHooks):
    """The view built its form without the stored values, and no page has shown them."""


@dataclass
class FormWatch:
    name: str
    is_prefill: bool
    #: ``None`` for a form that is written by hand.
    adapter: WTFormsAdapter | None = None
    #: ``None`` until the view has built the form, unless it is already known.
    prefix: str | None = None
    #: What is being posted.
    submission: Submission | None = None
    #: Whether to raise :class:`BlankForm`.
    needs_values: bool = False
    url: str = ""
    #: Each instance that the page's view built.
    shown: list[ShownForm] = field(default_factory=list)
    #: The cookies that the response set, which a browser would send with its post.
    cookies: dict[str, str] = field(default_factory=dict)
    errors: Problems = field(default_factory=list)

    def __post_init__(self) -> None:
        self._learns_prefix = self.prefix is None
        self._forms: dict[Any, dict[str, str]] = {}

    def process(
        self,
        form: Any,
        original: Any,
        formdata: Any = None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Stand in for the ``process`` method of a form, which is ``original``."""
        from .wtforms import children, is_stored

        formdata = kwargs.pop("formdata", formdata)
        is_ours = self._is_ours(form)
        posted = form.meta.wrap_formdata(form, formdata) if is_ours else None

        # The data was posted before the prefix could be known.
        if posted and self._learns_prefix and self.prefix and not self.is_prefill:
            formdata = MultiDict({self.prefix + k: posted.getlist(k) for k in posted})

        original(formdata, *args, **kwargs)

        if not is_ours:
            return

        given = dict(zip(("obj", "data"), args, strict=False)) | kwargs
        obj, data = given.pop("obj", None), given.pop("data", None)
        given |= dict(data or ())
        row = obj if is_stored(obj) else None
        self._forms[form] = sources = {
            key: "obj" if hasattr(row, key) else "data"
            for key, _ in children(form)
            if hasattr(row, key) or key in given
        }

        if self.submission is not None and posted:
            if self.needs_values and not sources:
                raise BlankForm

            self.submission.complete(form, sources)

    def _is_ours(self, form: Any) -> bool:
        adapter, prefix = self.adapter, form_prefix(form)

        # Every form on a page derives from FlaskForm, which has no fields.
        if not (
            adapter and (type(form) is adapter.form_class or adapter.group.arguments)
        ):
            return False

        if self.prefix is None:
            self.prefix = prefix

        if prefix != self.prefix and self._learns_prefix:
            raise ConfigurationError(
                f"The view of {self.name!r} builds its form with the prefixes"
                f" {self.prefix!r} and {prefix!r}. Choose one with 'form_prefix='."
            )

        return prefix == self.prefix

    def read(self) -> None:
        """Read the form once the view has returned, while its request is open."""
        self.url = request.url

        if self.adapter is None:
            return

        from .wtforms import form_errors, read_form

        exact = [each for each in self._forms if type(each) is self.adapter.form_class]
        forms = exact or self._forms

        if self.is_prefill:
            self.shown = [read_form(each, self._forms[each]) for each in forms]
        else:
            errors = (list(islice(form_errors(f), MAX_PROBLEMS + 1)) for f in forms)
            self.errors = next(filter(None, errors), [])


def watch_class(form_class: Any) -> None:
    """Report the class's instances to the current request's watch, if it has one.

    A view need not render its form, or even keep it, so no signal would find them all.
    """
    if form_class in _watched:
        return

    def process(form: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = has_request_context() and request.environ.get(FORM_KEY)

        # A base class may be watched too, for another route.
        if watch and watch.adapter and watch.adapter.form_class is form_class:
            return watch.process(form, original, *args, **kwargs)

        return original(*args, **kwargs)

    _watched.add(form_class)
    wrap_form_process(form_class, process)
