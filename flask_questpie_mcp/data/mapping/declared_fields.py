"""The fields that a declaration exposes, with their read and write rules."""

from __future__ import annotations

import dataclasses
from typing import Any

import marshmallow
from sqlalchemy.orm import Mapper

from ...errors import ConfigurationError, suggest
from ..collection_options import Declaration
from .fields import DESCRIBE_THE_TYPE, Field, is_generated, model_field
from .schema_fields import schema_fields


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

    return dataclasses.replace(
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
