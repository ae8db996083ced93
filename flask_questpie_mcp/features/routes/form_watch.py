"""Follow a form through one request: the page's, or the post's.

For WTForms, that means finding the instance of the class that the view builds.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from flask import has_request_context, request
from werkzeug.datastructures import MultiDict

from ...compat import form_prefix, wrap_form_process
from ...errors import ConfigurationError
from ...schema.coercion import Problems
from ...schema.input_problems import MAX_PROBLEMS
from ...subrequest import SkipHooks
from .route_environ import FORM_KEY

if TYPE_CHECKING:
    from ...schema.wtforms import WTFormsAdapter
    from ...schema.wtforms.form_submission import Submission
    from ...schema.wtforms.shown_form import ShownForm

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
        from ...schema.wtforms.form_submission import is_stored
        from ...schema.wtforms.shown_form import children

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

        from ...schema.wtforms.shown_form import form_errors, read_form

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
