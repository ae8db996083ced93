"""A collection's field, and how one is built from an attribute of the model.

A field lives as long as the app. A hybrid is the app's code, and its SQL may hold the
current user or the time. So a field keeps only a hybrid's type, and asks for the SQL on
each use, as the app's own queries do.
"""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace, UnionType
from typing import Any

import sqlalchemy as sa
from marshmallow import ValidationError
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapped, Mapper

from ...errors import ConfigurationError, ToolError, suggest
from ...policy import Rule
from ...schema.marshmallow.single_field import load_field
from ..collection_options import Declaration
from ..columns.column_types import kind_of, on_clock, with_own_places
from ..columns.value_kinds import Kind

DESCRIBE_THE_TYPE = (
    "Describe the type with a marshmallow field as its 'mcp_field' attribute, expose a"
    " hybrid that casts the column to text, or leave the field out."
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Field:
    #: The name that callers use, and the name of the model's attribute.
    name: str
    attribute: str
    #: The model's attribute as SQL. Read it through :attr:`expression`.
    sql: Any
    #: For a hybrid, returns its SQL of the moment. ``sql`` is then a NULL of its type.
    compute: Callable[[], Any] | None = None
    #: The column behind the attribute, if there is just one.
    column: sa.Column[Any] | None
    kind: Kind
    nullable: bool
    description: str | None
    #: Whether a new record must be given a value for it.
    required: bool
    #: Converts a non-null value to JSON. ``None`` if the value is JSON already.
    show: Callable[[Any], Any] | None
    json_schema: Mapping[str, Any]
    operators: tuple[str, ...]
    sortable: bool
    #: The field of the app's schema, without its validators.
    parser: Any = None
    #: Whether that field leaves parsing to ``kind``, and so needn't be followed by it.
    parsed_by_kind: bool = False
    read_rule: Rule = True
    write_rule: Rule = False

    @property
    def expression(self) -> Any:
        """The field as SQL, which may be kept only if there is no :attr:`compute`."""
        if self.compute is None:
            return self.sql

        return _as_kind(self.compute(), self.kind)

    def with_sql(self, sql: Any, **changes: Any) -> Field:
        """Return the field as another part of one statement selects it."""
        return replace(self, sql=sql, compute=None, **changes)

    @cached_property
    def sql_type(self) -> Any:
        """Kept, since a mapped attribute takes five calls to find its own."""
        return self.sql.type

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is a column that none of the app's code takes part in testing."""
        return self.column is not None and all(
            each.__module__.partition(".")[0] in ("sqlalchemy", "typing", "builtins")
            for comparator in (self.sql.comparator, self.sql.expression.comparator)
            for each in type(comparator).__mro__
        )

    @property
    def masked(self) -> bool:
        """Whether its schema may show something other than the stored value."""
        return self.operators != self.kind.operators

    def operand(self, value: Any, path: str) -> Any:
        """Parse a value to compare with. It need not be one that could be stored."""
        if self.parser is not None and not self.parsed_by_kind:
            if not isinstance(value, self.kind.python_only):
                value = load_field(self.parser, value, path)

        value = self.kind.read(value, path)

        if self.kind.check_operand is not None:
            try:
                self.kind.check_operand(value)
            except ValidationError as e:
                raise ToolError(f"{path}: {e.args[0]}", "invalid_input") from None

        return value


def model_field(
    declared: Declaration, mapper: Mapper[Any], name: str, sql: Any = None
) -> Field:
    """Return the field for one of the model's attributes.

    :param sql: What a hybrid has just given, for a field that ends with the request.
    """
    where = f"The field {name!r} of {declared}"
    descriptor = mapper.all_orm_descriptors.get(name)
    column = compute = None

    if name in mapper.column_attrs:
        first = mapper.column_attrs[name].columns[0]
        column = first if isinstance(first, sa.Column) else None
        sql = getattr(mapper.class_, name)
        description = getattr(first, "comment", None) or mapper.column_attrs[name].doc
        owners = (c for c in mapper.class_.__mro__ if name in _annotations(c))
        hint = _hint(next(owners, None), name)
    elif isinstance(descriptor, hybrid_property):
        if sql is None:
            compute = partial(hybrid_sql, mapper, name)
            sql = sa.type_coerce(sa.null(), _hybrid_type(mapper, name, where))

        description = descriptor.fget.__doc__
        hint = _hint(descriptor.fget, "return")
    elif name in mapper.relationships:
        raise ConfigurationError(f"{where} is a relationship. Put it in 'relations'.")
    else:
        raise ConfigurationError(
            f"{where} is not a column or a hybrid of {mapper.class_.__name__}."
            f"{suggest(name, mapper.all_orm_descriptors.keys())}"
        )

    kind = kind_of(sql.type, hint, declared.dialect)

    if kind is None:
        raise ConfigurationError(
            f"{where} has the type {type(sql.type).__name__}, which has no JSON form."
            f" {DESCRIBE_THE_TYPE}"
        )

    kind = on_clock(kind, getattr(descriptor, "info", {}).get("mcp_utc"))
    return Field(
        name=name,
        attribute=name,
        sql=_as_kind(sql, kind),
        compute=compute,
        column=column,
        kind=kind,
        nullable=column is None or bool(column.nullable),
        description=" ".join(description.split()) if description else None,
        required=column is not None and needs_value(mapper, name, column),
        show=kind.show,
        json_schema=kind.json_schema,
        operators=kind.operators,
        sortable=kind.sortable,
        read_rule=not kind.write_only,
    )


def expression_field(name: str, expression: Any, kind: Kind) -> Field:
    """Return a field that no declaration describes, only for use in a query."""
    return Field(
        name=name,
        attribute=name,
        sql=expression,
        column=None,
        kind=kind,
        nullable=True,
        description=None,
        required=False,
        show=kind.show,
        json_schema=kind.json_schema,
        operators=kind.operators,
        sortable=True,
    )


def is_generated(mapper: Mapper[Any], attribute: str) -> bool:
    """Whether the database or the mapper generates this attribute's value."""
    own = (mapper.version_id_col, mapper.polymorphic_on)
    return any(
        not isinstance(column, sa.Column)
        or column.computed is not None
        or column.identity is not None
        or column is getattr(column.table, "autoincrement_column", None)
        or any(column is each for each in own)
        or (column.primary_key and _has_default(column))
        for column in mapper.column_attrs[attribute].columns
    )


def needs_value(mapper: Mapper[Any], name: str, column: Any) -> bool:
    """Whether a new row must be given a value for this column attribute."""
    if is_generated(mapper, name) or column.nullable or _has_default(column):
        return False

    member = getattr(mapper.class_, "__dataclass_fields__", {}).get(name)
    return member is None or member.default is member.default_factory


def _has_default(column: sa.Column[Any]) -> bool:
    return column.default is not None or column.server_default is not None


def hybrid_sql(mapper: Mapper[Any], name: str) -> Any:
    return bare_sql(getattr(mapper.class_, name))


def bare_sql(hybrid: Any) -> Any:
    """Return the SQL in what a hybrid gives when it is read on its class."""
    sql = hybrid.__clause_element__()
    # Labels are for the select list, and two hybrids may well have the same one.
    return sql.element if isinstance(sql, sa.Label) else sql


def _hybrid_type(mapper: Mapper[Any], name: str, where: str) -> Any:
    try:
        return hybrid_sql(mapper, name).type
    except Exception as e:
        if _needs_request(e):
            return sa.types.NullType()

        raise ConfigurationError(
            f"{where} is a hybrid that does not work as SQL. Give it an expression,"
            f" with '@{name}.expression'."
        ) from e


def _needs_request(error: Exception) -> bool:
    """Whether it is how ``request``, ``g`` or ``current_user`` fail with no caller."""
    if isinstance(error, AttributeError):
        library = type(error.obj).__module__
        return error.obj is None or library.startswith(
            ("flask.", "flask_login.", "werkzeug.")
        )

    return type(error) in (RuntimeError, LookupError)


def _as_kind(sql: Any, kind: Kind) -> Any:
    if kind.name == "decimal" and not kind.converted:
        return with_own_places(sql)

    return sql if kind.sql_type is None else sa.type_coerce(sql, kind.sql_type)


def _annotations(owner: Any) -> Mapping[str, Any]:
    try:
        return getattr(owner, "__annotations__", {})
    except NameError:
        return {}


def _hint(owner: Any, name: str) -> Any:
    """Return the ``X`` of an annotation such as ``Mapped[X | None]``, if known."""
    if name not in _annotations(owner):
        return None

    # One at a time, as another may name something imported only for type checkers.
    alone = SimpleNamespace(__annotations__={name: _annotations(owner)[name]})
    namespace = vars(sys.modules.get(owner.__module__, typing))

    try:
        hint = typing.get_type_hints(alone, namespace)[name]
    except (NameError, TypeError, AttributeError):
        return None

    while typing.get_origin(hint) in (Mapped, typing.Union, UnionType):
        hint, *others = (a for a in typing.get_args(hint) if a is not type(None))

        if others:
            return None

    return typing.get_origin(hint) or hint
