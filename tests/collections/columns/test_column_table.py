"""What ``get`` shows of each column type is accepted back, or the type is refused."""

import jsonschema
import pytest
import sqlalchemy as sa
import sqlalchemy_utils
from marshmallow_sqlalchemy import ModelConversionError, SQLAlchemyAutoSchema
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.orm import DeclarativeBase

from flask_questpie_mcp import ConfigurationError, public_error_code
from tests.collections.column_table import ABSTRACT, CASES, LITE, MY, PG, Level
from tests.collections.site import ALL, ids

#: Columns in a table: as many as one ``where`` can test.
WIDTH = 16
#: MariaDB has these, and MySQL doesn't.
NOT_MYSQL = ("UUID", "INET4", "INET6")


def test_table_is_complete():
    """The table has a case for every type that the libraries export."""
    exported = {
        each
        for module in (sa.types, sqlite, postgresql, mysql, sqlalchemy_utils)
        for name, each in vars(module).items()
        if isinstance(each, type) and issubclass(each, sa.types.TypeEngine)
        if name not in ABSTRACT and not name.startswith("_")
    }
    assert exported - {type(case.type) for case in CASES} == set()


def model_of(cases):
    class Base(DeclarativeBase):
        pass

    columns = {name: sa.Column(case.type) for name, case in cases.items()}
    key = sa.Column(sa.Integer, primary_key=True)
    table = f"table_{next(iter(cases))}"
    return type("Row", (Base,), {"__tablename__": table, "id": key, **columns})


def auto_schema(model, names):
    options = {"model": model, "load_instance": True, "fields": ["id", *names]}
    return type(SQLAlchemyAutoSchema)(
        "Auto", (SQLAlchemyAutoSchema,), {"Meta": type("Meta", (), options)}
    )


def can_be_generated(model, name):
    """marshmallow-sqlalchemy has no field for some types, and crashes on others."""
    try:
        auto_schema(model, [name])()
    except (ModelConversionError, TypeError, AttributeError, NotImplementedError):
        return False

    return True


def cases_for(site, accepted):
    assert site.kind in (LITE, PG, MY)
    return {
        f"{type(case.type).__name__.lower()}_{index}": case
        for index, case in enumerate(CASES)
        if site.kind in case.on and (case.values is not None) == accepted
        if site.engine.dialect.name != "mysql"
        or type(case.type).__name__ not in NOT_MYSQL
    }


# The libraries give these warnings for any use of those types.
@pytest.mark.filterwarnings("ignore:TypeDecorator EncryptedType.. will not produce")
@pytest.mark.filterwarnings("ignore:Type object .*mysql.* OperatorClass")
@pytest.mark.filterwarnings("ignore:`Field` should not be instantiated")
@pytest.mark.parametrize("declared_by", ["fields", "auto schema"])
def test_round_trip(site, declared_by):
    """A value fits the tool's schema, is shown as sent, is found, and is cleared."""
    if site.kind == "postgresql":
        site.sql("CREATE EXTENSION citext; CREATE EXTENSION hstore")
        site.sql(f"ALTER DATABASE {site.engine.url.database} SET timezone = 'UTC'")
        site.engine.dispose()

    listed = list(cases_for(site, accepted=True).items())
    tables = {
        f"t{n}": dict(listed[n : n + WIDTH]) for n in range(0, len(listed), WIDTH)
    }
    mcp = site.serve(dict.fromkeys(tables, (*ALL, "aggregate")))

    for name, cases in tables.items():
        model = model_of(cases)
        model.metadata.create_all(site.engine)

        if declared_by == "fields":
            source = {"fields": ["id", *cases]}
        else:
            for column, case in list(cases.items()):
                if not (case.auto and can_be_generated(model, column)):
                    del cases[column]

            source = {"schema": auto_schema(model, cases)}

        mcp.collection(name, model, writable=list(cases), access=True, **source)

    wire = site.wire()
    tools = wire.tools()

    for name, cases in tables.items():
        schema = tools[f"{name}_create"]["inputSchema"]
        check_table(wire, name, cases, schema, by_schema=declared_by != "fields")


def check_table(wire, name, cases, schema, by_schema):
    def value(case, index):
        # marshmallow-sqlalchemy shows the members of an 'Enum' column by name.
        if by_schema and isinstance(case.type, sa.Enum) and case.type.enum_class:
            return Level(case.values[index]).name

        return case.values[index]

    rows = [{c: value(case, index) for c, case in cases.items()} for index in (0, 1)]

    for id, data in enumerate(rows, 1):
        jsonschema.validate({"data": data}, schema)
        assert wire.value(f"{name}_create", {"data": data}) == {"id": id, **data}

    def found(where):
        return ids(wire.value(f"{name}_list", {"where": where, "columns": ["id"]}))

    where = {c: rows[1][c] for c, case in cases.items() if case.found}
    assert found(where) == ([2] if where else [1, 2])

    for column, case in cases.items():
        if not case.found:
            where = {column: {"eq": rows[1][column]}}
            assert wire.error(f"{name}_count", {"where": where})[0] == "invalid_input"

        if case.bad is not None:
            code, text = wire.error(f"{name}_create", {"data": {column: case.bad}})
            assert code == "invalid_input" and text.startswith(f"data.{column}"), column
            where = {column: {"eq": case.bad}}
            assert wire.error(f"{name}_count", {"where": where})[0] == code, column

        if not by_schema:
            check_paging(wire, name, column)
            check_aggregates(wire, name, column, [row[column] for row in rows])

    changed = wire.value(f"{name}_update", {"id": 1, "data": rows[1]})
    assert changed == {"id": 1, **rows[1]}
    cleared = wire.value(f"{name}_update", {"id": 1, "clear": list(cases)})
    assert cleared == {"id": 1, **dict.fromkeys(cases)}
    assert found(dict.fromkeys(cases)) == [1]


def check_paging(wire, name, column):
    """A column has no order, or a cursor leads from one of its rows to the other."""
    arguments = {"sort": [column], "columns": ["id"], "limit": 1}
    result = wire.call(f"{name}_list", arguments)

    if result.get("isError"):
        assert public_error_code(result) == "invalid_input", column
        return

    first = result["structuredContent"]
    second = wire.value(f"{name}_list", {**arguments, "cursor": first["nextCursor"]})
    assert sorted(ids(first) + ids(second)) == [1, 2], column


def check_aggregates(wire, name, column, values):
    """A term is refused, or it runs. Groups and extremes are values of the column.

    A group's key finds its rows, and in 'having' the group.
    """

    def groups(**arguments):
        result = wire.call(f"{name}_aggregate", arguments)
        assert (
            not result.get("isError") or public_error_code(result) == "invalid_input"
        ), (column, arguments)
        return result.get("structuredContent", {}).get("groups", [])

    def check_key(group, term):
        where = {column: {"eq": group[term]}}
        assert groups(where=where) == [{"count()": group["count()"]}], (term, where)

    terms = {"group_by": [column], "measures": ["count()", f"count_distinct({column})"]}
    found = groups(**terms)

    for group in found:
        assert group[column] in values, column
        check_key(group, column)

    for group in found[:1]:
        kept = groups(**terms, having={column: {"eq": group[column]}})
        assert kept == [group], column

    for group in groups(measures=[f"max({column})"]):
        assert group[f"max({column})"] in values, column

    groups(measures=[f"avg({column} - id)", f"sum({column})"])

    for group in groups(group_by=[f"week({column})"]):
        check_key(group, f"week({column})")


def test_refused(site):
    """A type with no JSON form is refused when declared, with the fix."""
    for name, case in cases_for(site, accepted=False).items():
        mcp = site.serve(["rows"])
        mcp.collection("rows", model_of({name: case}), fields=[name], access=True)

        with pytest.raises(ConfigurationError, match=case.fix):
            mcp.scopes(site.app)
