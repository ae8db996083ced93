"""Find the instance of a WTForms class that a view builds during a route's request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from flask import has_request_context, request
from werkzeug.datastructures import MultiDict

from ...compat import form_prefix
from ...errors import ConfigurationError
from ...schema.coercion import Problems
from ...schema.wtforms import WTFormsAdapter
from ...schema.wtforms.shown_form import ShownForm, form_errors, read_form
from .route_environ import FORM_KEY

_watched: WeakSet[Any] = WeakSet()


@dataclass
class FormWatch:
    name: str
    adapter: WTFormsAdapter
    #: ``None`` until the view has built the form, unless it is already known.
    prefix: str | None
    is_prefill: bool
    forms: list[Any] = field(default_factory=list)
    shown: ShownForm | None = None
    #: The cookies that the response set, which a browser would send with its post.
    cookies: dict[str, str] = field(default_factory=dict)
    errors: Problems = field(default_factory=list)

    def __post_init__(self) -> None:
        self._learns_prefix = self.prefix is None

    def add(self, form: Any, formdata: Any) -> Any:
        """Record a form that is about to process its data, and return that data."""
        form_class, prefix = self.adapter.form_class, form_prefix(form)

        # Every form on a page derives from FlaskForm, which has no fields.
        if type(form) is not form_class and not self.adapter.group.arguments:
            return formdata

        if self.prefix is None:
            self.prefix = prefix

        if prefix == self.prefix:
            self.forms.append(form)
        elif self._learns_prefix:
            raise ConfigurationError(
                f"The view of {self.name!r} builds its form with the prefixes"
                f" {self.prefix!r} and {prefix!r}. Choose one with 'form_prefix='."
            )

        if self._learns_prefix and prefix and not self.is_prefill:
            # The data was posted before the prefix could be known.
            if (sent := form.meta.wrap_formdata(form, formdata)) is not None:
                return MultiDict({prefix + key: sent.getlist(key) for key in sent})

        return formdata

    def read(self) -> None:
        """Read the form once the view has returned, while its request is open."""
        exact = [each for each in self.forms if type(each) is self.adapter.form_class]
        forms = exact or self.forms

        if not self.is_prefill:
            self.errors = next(filter(None, (list(form_errors(f)) for f in forms)), [])
        elif forms:
            self.shown = read_form(forms[-1])


def watch_class(form_class: Any) -> None:
    """Report the class's instances to the current request's watch, if it has one.

    A view need not render its form, or even keep it, so no signal would find them all.
    """
    if form_class in _watched:
        return

    own = vars(form_class).get("process")

    def process(form: Any, formdata: Any = None, *args: Any, **kwargs: Any) -> Any:
        watch = has_request_context() and request.environ.get(FORM_KEY)

        # A base class may be watched too, for another route.
        if watch and watch.adapter.form_class is form_class:
            formdata = watch.add(form, formdata)

        original = own.__get__(form) if own else super(form_class, form).process
        return original(formdata, *args, **kwargs)

    _watched.add(form_class)
    form_class.process = process
