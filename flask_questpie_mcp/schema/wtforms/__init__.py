"""The adapter for WTForms classes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from flask import current_app, has_app_context

from ...errors import ConfigurationError
from ...subrequest import call_in_context
from ..adapter import Adapter
from ..coercion import Problem
from ..input_problems import input_error
from ..schema_nodes import Direction, Labels, Node
from .form_fields import FieldGroup, is_multiple, read_form_class
from .form_schema import describe_group
from .form_submission import Submission
from .shown_form import form_errors

T = TypeVar("T")

#: The kinds of field whose JSON type has no empty value.
_CLEARABLE = {
    *("integer", "number", "decimal", "choice"),
    *("date", "month", "time", "datetime"),
}


class WTFormsAdapter(Adapter):
    """:param prefilled: Whether a field that is left out keeps the value it shows."""

    def __init__(self, form_class: Any, where: str, prefilled: bool = False) -> None:
        super().__init__(where)
        self.form_class = form_class
        self._prefilled = prefilled
        self.group, self._node = _in_blank_request(self._read)

    def _read(self) -> tuple[FieldGroup, Node]:
        group = read_form_class(self.form_class, self.where)
        return group, describe_group(group, self._prefilled)

    def describe(self, direction: Direction) -> Node:
        if direction == "dump":
            raise ConfigurationError(
                f"{self.where} is a WTForms class, which describes only input. Use a"
                " marshmallow schema."
            )

        return self._node

    def validate(self, arguments: dict[str, Any]) -> Iterable[Problem]:
        """Check names and types. The validators need the form that the view builds."""
        return Submission(self.group, arguments, partial=self._prefilled).problems

    def load(self, arguments: dict[str, Any]) -> Any:
        """Build and validate the form, and return its data."""
        submission = Submission(self.group, arguments)
        form = self.form_class(formdata=submission.data, meta={"csrf": False})
        submission.complete(form, {})

        if submission.problems or not form.validate():
            raise input_error(submission.problems or form_errors(form))

        return {key: form[key].data for key in self.group.arguments if key in form}

    def labels(self, key: str, node: Node) -> Labels:
        control = self.group.arguments.get(key)
        return control.choices if control else {}

    def clearable(self) -> list[str]:
        return [
            key
            for key, each in self.group.arguments.items()
            if self._prefilled
            and each.kind in _CLEARABLE
            and each.field.flags.optional
            and not is_multiple(each.field)
        ]


def _in_blank_request(function: Callable[[], T]) -> T:
    """Translating a label needs a request, but no caller should choose the language."""
    if not has_app_context():
        return function()

    request_context = current_app.test_request_context()
    return call_in_context(
        current_app.app_context(), lambda: call_in_context(request_context, function)
    )
