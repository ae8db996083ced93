"""Build a collection's fields, from the model's attributes or a marshmallow schema.

Start at :func:`declared_fields`, which also gives each its read and write rules.

A field lives as long as the app. A hybrid is the app's code, and its SQL may hold the
current user or the time. So a field keeps only a hybrid's type, and asks for the SQL on
each use, as the app's own queries do.

A schema's field that dumps in its own way may be masking the stored value, which
sorting or comparing would reveal. So it can only be tested for null.
"""

from __future__ import annotations

import copy
import datetime as dt
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from types import SimpleNamespace, UnionType
from typing import Any

import marshmallow
import sqlalchemy as sa
from marshmallow import ValidationError, fields, validate
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapped, Mapper

from ..compat import annotations_of, from_objects, hook_names, overrides_serialize
from ..errors import ConfigurationError, ToolError, suggest
from ..release import Rule
from ..schema.coercion import InputError
from ..schema.marshmallow import load_field
from ..schema.marshmallow.export import as_schema, export_field
from ..schema.marshmallow.introspection import is_iso_datetime, serialize
from ..schema.values import to_json
from .declare import Declaration
from .kinds import BY_CLASS, NULL_TESTS, Kind
from .types import kind_of, on_clock, with_own_places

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
    #: In a rule, has the app's comparator make a test, given an operator and a value.
    own_test: Callable[[str, Any], Any] | None = None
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
        hint = _hint(_annotated_in(mapper).get(name), name)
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
    sql = bare_sql(getattr(mapper.class_, name))

    if not uses_only(sql, mapper.persist_selectable, mapper.selectable):
        raise ConfigurationError(
            f"The hybrid {name!r} of {mapper.class_.__name__} names another table"
            " outside a subquery, so it needs a join. Give it a correlated subquery, or"
            " declare the relationship in 'relations'."
        )

    return sql


def uses_only(sql: Any, *tables: Any) -> bool:
    """Whether it adds no other table to FROM, which would be joined to every row."""
    own = [source for table in tables for source in from_objects(table)]
    return all(source in own for source in from_objects(sql))


def bare_sql(hybrid: Any) -> Any:
    """Return the SQL in what a hybrid gives when it is read on its class."""
    sql = hybrid.__clause_element__()
    # Labels are for the select list, and two hybrids may well have the same one.
    return sql.element if isinstance(sql, sa.Label) else sql


def _hybrid_type(mapper: Mapper[Any], name: str, where: str) -> Any:
    try:
        return hybrid_sql(mapper, name).type
    except ConfigurationError:
        raise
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


@lru_cache(maxsize=1)  # A model's fields are resolved one after another.
def _annotated_in(mapper: Mapper[Any]) -> Mapping[str, type]:
    """Return the nearest class that annotates each of a model's attributes."""
    classes = reversed(mapper.class_.__mro__)
    return {name: each for each in classes for name in annotations_of(each)}


def _hint(owner: Any, name: str) -> Any:
    """Return the ``X`` of an annotation such as ``Mapped[X | None]``, if known."""
    if name not in annotations_of(owner):
        return None

    # One at a time, as another may name something imported only for type checkers.
    alone = SimpleNamespace(__annotations__={name: annotations_of(owner)[name]})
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


def declared_fields(
    declared: Declaration, mapper: Mapper[Any], schema: marshmallow.Schema | None
) -> dict[str, Field]:
    if schema is None:
        found = [model_field(declared, mapper, name) for name in declared.fields or ()]
    else:
        found = list(schema_fields(declared, mapper, schema))

    fields = {field.name: field for field in found}

    for option in ("writable", "field_access", "search"):
        for name in getattr(declared, option):
            if name not in fields:
                raise ConfigurationError(
                    f"{option!r} of {declared} names {name!r}, which is not one of its"
                    f" fields.{suggest(name, fields)}"
                )

    return {name: _with_rules(f, declared, mapper) for name, f in fields.items()}


def check_search(declared: Declaration, fields: dict[str, Field]) -> None:
    for name in declared.search:
        if "contains" not in fields[name].operators:
            raise ConfigurationError(
                f"'search' of {declared} names {name!r}, which is not stored as the"
                " text that it shows. Take it out."
            )


def _with_rules(field: Field, declared: Declaration, mapper: Mapper[Any]) -> Field:
    rules = declared.field_access.get(field.name, {})
    writable = field.name in declared.writable

    if writable and (reason := _why_not_writable(field, mapper)):
        raise ConfigurationError(
            f"The field {field.name!r} of {declared} can't be written: {reason}. Take"
            " it out of 'writable'."
        )

    read_rule = field.read_rule and rules.get("read", True)

    # A schema field that dumps in its own way supplies the missing JSON form.
    if (held := field.kind.opaque) and read_rule and field.show is field.kind.show:
        raise ConfigurationError(
            f"The field {field.name!r} of {declared} holds {held.__name__} objects,"
            f" which have no JSON form. {DESCRIBE_THE_TYPE}"
        )

    return replace(
        field,
        read_rule=read_rule,
        write_rule=writable and rules.get("write", True),
    )


def _why_not_writable(field: Field, mapper: Mapper[Any]) -> str | None:
    if field.parser is not None and field.parser.dump_only:
        return "the schema has it as dump_only"

    if field.attribute in mapper.column_attrs:
        generated = is_generated(mapper, field.attribute)
        return "its value is generated" if generated else None

    hybrid: Any = mapper.all_orm_descriptors[field.attribute]
    return "the hybrid has no setter" if hybrid.fset is None else None


#: The classes that an auto schema picks from a column's storage type, each with the
#: kinds that it handles correctly.
_GENERATED: dict[type, tuple[str, ...]] = {
    fields.Field: (),
    fields.Raw: (),
    fields.String: ("text", "enum", "uuid", "address", "bits"),
    fields.Integer: ("integer", "enum"),
    fields.Float: ("number",),
    fields.Decimal: ("decimal", "number"),
    fields.Time: (),
    fields.List: ("list of text", "list of integer"),
}


class _ColumnField(fields.Raw):
    """Replaces a generated field that would misread its column."""

    def __init__(self, given: Any, field: Field) -> None:
        vars(self).update(vars(given))
        self.kind = field.kind
        self.metadata = {"json_schema": field.json_schema, **given.metadata}

    def _deserialize(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.kind.read(value, "", to_store=True)
        except InputError as e:
            raise ValidationError([text for _, text in e.problems]) from None


def schema_of(declared: Declaration) -> marshmallow.Schema | None:
    """Return a copy of the declared schema, whose fields may be replaced."""
    if declared.schema is None:
        return None

    schema = as_schema(declared.schema, f"The schema of {declared}")

    # Such a hook may be what hides a value, and rows are never dumped whole.
    for name in hook_names(schema, "pre_dump", "post_dump"):
        raise ConfigurationError(
            f"The schema of {declared} has the dump hook {name!r}, which would not"
            " run, since fields are dumped one by one. Give a schema without it."
        )

    own = copy.copy(schema)
    own.fields, own.load_fields = dict(schema.fields), dict(schema.load_fields)
    return own


def schema_fields(
    declared: Declaration, mapper: Mapper[Any], schema: marshmallow.Schema
) -> Iterator[Field]:
    for name, given in list(schema.fields.items()):
        where = f"The field {name!r} of {declared}"

        if _is_computed(given):
            raise ConfigurationError(
                f"{where} is computed by the schema. Make it a hybrid of the model, or"
                " leave it out with 'exclude'."
            )

        field = model_field(declared, mapper, given.attribute or name)

        if replaced := _has_wrong_class(given, field):
            given = _ColumnField(given, field)

        # Older auto schemas also limit the length of an enum's member, which has none.
        if replaced or isinstance(given, fields.Enum | fields.NaiveDateTime):
            given = schema.fields[name] = copy.copy(given)
            _use_columns_clock(given, field.kind)
            given.validators = [
                each for each in given.validators if not _limits_storage(each, field)
            ]

            if name in schema.load_fields:
                schema.load_fields[name] = given

        parser = copy.copy(given)
        parser.validators = []

        # An operand need not fit the field.
        if isinstance(parser, fields.Decimal):
            parser.places = None

        # A field with a custom dump may be masking the stored value, which filters,
        # sorting and cursors would reveal.
        stock = replaced or _has_stock_dump(given)
        exported = export_field(given, "dump" if given.dump_only else "load", where)
        # A lazy string must not wait for the language of whoever asks first.
        description = str(given.metadata.get("description") or "")
        yield replace(
            field,
            name=given.data_key or name,
            description=description or field.description,
            required=given.required
            or (field.required and given.load_default is marshmallow.missing),
            show=field.show if replaced else _show(given, field),
            json_schema=_with_column_details(exported, given, field.kind),
            operators=field.operators if stock else NULL_TESTS,
            sortable=field.sortable and stock,
            parser=parser,
            parsed_by_kind=replaced,
            read_rule=field.read_rule and not given.load_only,
        )


def _use_columns_clock(given: Any, kind: Kind) -> None:
    """A naive value is stored as it is loaded, so load it in its column's zone."""
    if isinstance(given, fields.NaiveDateTime) and given.timezone is None:
        if kind.in_utc and kind is not BY_CLASS[dt.datetime]:
            given.timezone = dt.timezone.utc


def _is_computed(given: Any) -> bool:
    # flask-marshmallow's 'URLFor' and 'Hyperlinks' also have no attribute to read.
    return isinstance(given, fields.Function | fields.Method) or (
        type(given).__module__ == "flask_marshmallow.fields"
    )


def _has_wrong_class(given: Any, field: Field) -> bool:
    """Whether a field was generated from a storage type that its values don't have."""
    kind, handled = field.kind, _GENERATED.get(type(given))

    if handled is None or not _has_stock_dump(given):
        return False

    if getattr(given, "format", None) not in (None, "iso"):
        return False

    if kind.name == "enum" and kind.converted:
        wanted = "integer" if type(given) is fields.Integer else "string"
        return kind.name not in handled or kind.json_schema.get("type") != wanted

    if kind.name not in ("text", "enum"):
        if any(_limits_storage(each, field) for each in given.validators):
            return True

    return kind.name not in handled and (kind.converted or kind.name == "base64")


def _limits_storage(validator: Any, field: Field) -> bool:
    """Whether it is the generated limit, which is on what is stored, not the value."""
    length = getattr(field.sql_type, "length", None)
    return type(validator) is validate.Length and (
        (validator.min, validator.max, validator.equal) == (None, length, None)
    )


def _with_column_details(exported: Any, given: Any, kind: Kind) -> Any:
    """Add the details that a plain field lacks, such as a ``ChoiceType``'s choices."""
    # Beyond 2**53, a result has the digits as a string.
    if type(given) is fields.Integer and isinstance(kind.json_schema.get("type"), list):
        null = ["null"] if given.allow_none else []
        exported = {**exported, "type": [*kind.json_schema["type"], *null]}

    if not kind.converted or kind.name not in _GENERATED.get(type(given), ()):
        return exported

    details = dict(kind.json_schema)

    if "enum" in details and given.allow_none:
        details["enum"] = [*details["enum"], None]

    return {**details, **exported}


def _has_stock_dump(given: Any) -> bool:
    if isinstance(given, fields.List) and not _has_stock_dump(given.inner):
        return False

    return not overrides_serialize(given)


def _show(given: Any, field: Field) -> Callable[[Any], Any] | None:
    key, kind = field.attribute, field.kind

    def dump(value: Any) -> Any:
        return to_json(given.serialize(key, {key: value}))

    if not _has_stock_dump(given):
        return dump

    # A generated field would show such an object's 'repr', or fail on it.
    if kind.opaque and not any("__str__" in vars(c) for c in kind.opaque.__mro__[:-1]):
        return field.show

    # marshmallow leaves the offset off a naive datetime, which hosts reject.
    if is_iso_datetime(given):
        states_zone = getattr(given, "timezone", None)
        return partial(serialize, given) if states_zone else field.show

    # 'str(value)' would be a choice's label or a country's name, not its code.
    if kind.converted and kind.name in ("text", "enum") and not kind.opaque:
        if isinstance(given, fields.String | fields.Integer):
            return lambda value: dump((kind.show or to_json)(value))

    return dump
