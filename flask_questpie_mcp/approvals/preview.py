"""Find what the steps of a write would change, without making them.

This takes the write's own path up to the point where it would touch a row: the same
validation, rules and locks. So a call that can be known to fail does so here, and the
rows stay as they were shown until the transaction ends. No hook runs.

- A stored value is shown only if the caller may read its field, with a read tool. A new
  value is always shown, so another person must be able to read its field to decide.
- Every step is shown against the rows as they are before the first. So a ``where`` must
  match the same rows when its turn comes, which the batch checks against ``matches``.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from decimal import Decimal
from enum import Enum
from types import SimpleNamespace
from typing import Any, Literal
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import Mapper
from sqlalchemy.sql import operators, visitors

from ..collections.access import CallerView
from ..collections.api import NO_VERSION, get_global
from ..collections.batch import (
    LINKS,
    Step,
    resolve_references,
    step_errors,
    step_number,
)
from ..collections.calls import named_arguments
from ..collections.errors import unknown
from ..collections.records import Shape, equal_to, id_of, key_record, not_found, read_id
from ..collections.write import atomic, read_version
from ..collections.write_locks import (
    lock_row,
    locked,
    refused_values,
    rule_admits,
    stale,
)
from ..collections.write_many import linkable_relations, lock_matching, related_rows
from ..collections.write_references import check_references, references_to_check
from ..collections.write_values import (
    JSONText,
    Values,
    as_operands,
    columns_of,
    has_stock_constructor,
    read_assigned,
    read_data,
)
from ..compat import has_foreign_listeners, type_variant
from ..context import Context
from ..db.drivers import MYSQL
from ..errors import ToolError
from ..schema.values import decode_text, to_json
from .change import (
    HIDDEN,
    Change,
    Line,
    Record,
    Section,
    Source,
    Value,
    digest_of,
    show,
)

_LABEL_FIELDS = 3
_LABEL_LENGTH = 80
#: The characters that a call's old values share, and the fewest that each one gets.
_OLD_BUDGET, _OLD_LENGTH = 64_000, 120
_ROWS_PER_QUERY = 25
#: The types whose values compare alike before and after they are stored.
_EXACT_TYPES = {
    *(sa.Boolean, sa.SmallInteger, sa.Integer, sa.BigInteger, sa.Numeric),
    *(sa.String, sa.Unicode, sa.Text, sa.UnicodeText, sa.Enum, sa.Uuid),
}


class Preview:
    """The change that one call's steps make. Its rows are locked once it is built."""

    def __init__(self, steps: Sequence[Step], ctx: Context, *, is_batch: bool) -> None:
        #: The ids of the rows that each ``where`` matches, by its step.
        self.matches: dict[int, list[Any]] = {}
        self._ctx = ctx
        self._releases = releases = ctx._endpoint.catalog.releases
        self._sections: list[Section] = []
        self._sources: dict[tuple[str, ...], Source] = {}
        #: The steps that create a record, each with that record as it is shown.
        self._created: dict[int, Value] = {}
        self._creates_in = Counter[str]()
        self._touched: set[tuple[str, str]] = set()
        rows = sum(step.count for step in steps)
        self._old_length = max(_OLD_LENGTH, _OLD_BUDGET // max(rows, 1))

        for step in steps:
            view = releases.view(step.released, step.verb, ctx)

            with step_errors(step.index) if is_batch else nullcontext(), atomic(view):
                self._add(step, view)

    def change(self, title: str) -> Change:
        return Change(title, [], self._sections, list(self._sources.values()))

    def _add(self, step: Step, view: CallerView) -> None:
        policy = step.released.entry.workload.get(step.verb)

        if self._ctx.transport == "workload" and policy and policy.handoff:
            raise ToolError(
                "This needs a person's approval, and its records can't be read for"
                " that outside the workload's handoff."
            )

        view.require(step.verb)
        name, is_global = view.entity.name, view.entity.declared.kind == "globals"

        if step.operation == "create":
            records = [self._create(step, view)]
        elif step.operation in LINKS:
            records = [self._link(step, view)]
        else:
            records = list(self._change(step, view))

        last = self._sections[-1] if self._sections else None
        kind = step.operation, name, is_global

        if last is None or (last.operation, last.collection, last.is_global) != kind:
            cascades = self._cascades(view) if step.operation == "delete" else []
            self._sections.append(last := Section(*kind, 0, [], cascades))

        last.count += step.count
        last.records += records

    def _create(self, step: Step, view: CallerView) -> Record:
        data = self._data(step, view)
        new = self._new_values(view, data, None, [], read_assigned(view))
        self._source(view, new, [])
        self._created[step.index] = id = Value("new", str(len(self._created) + 1))
        self._creates_in[view.entity.name] += 1
        return Record(id, {}, [Line(name, new=each) for name, each in new.items()])

    def _change(self, step: Step, view: CallerView) -> Iterator[Record]:
        """Yield each record that an update or a delete finds."""
        (row, keys, fresh, unmade), new = self._targets(step, view), {}

        if step.operation == "update":
            new = self._new_values(view, self._data(step, view), row, fresh)

        for id in unmade:
            self._source(view, new, [])
            yield Record(id, {}, [Line(name, new=each) for name, each in new.items()])

        for record, old in self._stored(view, keys, new):
            for name, value in new.items():
                before = show(old[name], self._old_length) if name in old else HIDDEN
                record.lines.append(Line(name, before, value))

            yield record
            # The rows of one step get the same values, so once in full is enough.
            new = {name: _cut(each, self._old_length) for name, each in new.items()}

    def _link(self, step: Step, view: CallerView) -> Record:
        name, relations = step.arguments["relation"], linkable_relations(view)

        if not isinstance(name, str) or name not in relations:
            raise unknown("linkable relation", name, relations, "relation")

        _, keys, _, unmade = self._targets(step, view)
        records = [record for record, _ in self._stored(view, keys)]
        [record] = records or [Record(unmade[0], {}, [])]
        target, followed = relations[name].target, view.follow(name)

        for index, given in enumerate(step.arguments["ids"]):
            if not (value := self._reference(view, "ids", given, [given], name)):
                key = read_id(target, given, f"ids[{index}]")
                related_rows(view, name, target, [key], index)
                words = [show(id_of(target, key_record(target, key))).text]

                for other, _ in self._stored(followed[1], [key]) if followed else ():
                    words += [each.text for each in other.label.values() if each.text]

                value = Value("text", " · ".join(words[:2]))

            record.lines.append(Line(name, new=value))

        return record

    def _targets(
        self, step: Step, view: CallerView
    ) -> tuple[Any, list[list[Any]], list[list[Any]], Sequence[Value | None]]:
        """Lock a step's rows, and check its rule.

        Return the first row, the keys of all, the keys of those that no earlier step
        changes, and the ids of those yet to be made.
        """
        entity, arguments = view.entity, step.arguments
        version, unmade = arguments.get("expected_version"), []

        if entity.declared.kind == "globals":
            if (row := _global_row(view, version)) is None:
                return None, [], [], [None]

            keys = [as_operands(view, entity.key, sa.inspect(row).identity)]
            return row, keys, keys, []

        if "where" in arguments:
            ids, version = self._matching(step, view), None
            unmade = [Value("new")] * (step.count - len(ids))
        elif new := self._reference(view, "id", arguments["id"], arguments["id"]):
            return None, [], [], [new]
        else:
            ids = [arguments["id"]]

        if not (keys := [read_id(entity, id) for id in ids]):
            return None, [], [], unmade

        # An earlier step may give a row the values that this one needs.
        marks = [(entity.name, repr(key)) for key in keys]
        fresh = [
            k for k, mark in zip(keys, marks, strict=True) if mark not in self._touched
        ]
        self._touched.update(marks)

        if "where" in arguments or not fresh:
            row = lock_row(view, keys[0], "read", None)
        else:
            row = lock_row(view, keys[0], step.verb, read_version(view, version))

        if row is None:
            raise not_found(entity)

        if "where" in arguments and fresh and not rule_admits(view, fresh, step.verb):
            raise ToolError(
                f"You may not {step.verb} some of the records that match.",
                "access_denied",
            )

        return row, keys, fresh, unmade

    def _matching(self, step: Step, view: CallerView) -> list[Any]:
        where, keys = step.arguments["where"], []

        if not self._reference(view, "where", where, where):
            keys = lock_matching(
                view, where, self._releases.settings.max_write_rows + 1
            )

        found = len(keys)

        if not found <= step.count <= found + self._creates_in[view.entity.name]:
            most = self._releases.settings.max_write_rows
            raise ToolError(
                f"'where' matches {found if found <= most else f'over {most}'}, but"
                f" 'expected_count' is {step.count}. Check which records match before"
                " you retry."
                + " Matches are shown to the user as they are before the first step."
                * bool(step.index),
                "conflict",
            )

        self.matches[step.index] = [id_of(view.entity, each) for each in keys]
        return self.matches[step.index]

    def _reference(
        self, view: CallerView, name: str, given: Any, argument: Any, relation: str = ""
    ) -> Value | None:
        """Return how to show a value that names a record of an earlier step."""
        try:
            resolve_references(view, {name: argument, "relation": relation}, {})
        except ToolError:
            if not (numbers := _step_numbers(given)) <= self._created.keys():
                raise

            return self._created[min(numbers)]

        return None

    def _data(self, step: Step, view: CallerView) -> Any:
        settings = self._releases.settings
        return named_arguments(view, step.operation, step.arguments, settings)["data"]

    def _new_values(
        self,
        view: CallerView,
        data: Mapping[str, Any],
        row: Any,
        fresh: list[list[Any]],
        assigned: Mapping[str, Any] | None = None,
    ) -> dict[str, Value]:
        """Validate a step's data, and return it as it would be stored."""
        fields = view.writable()
        later = {
            name: value
            for name, given in data.items()
            if name in fields and self._created
            if (value := self._reference(view, "data", given, {name: given}))
        }
        known = {name: value for name, value in data.items() if name not in later}
        reserved = {*(assigned or ()), *(fields[name].attribute for name in later)}
        values = Values()

        # The app's schema may need the keys that are still missing.
        if not (later and view.entity.schema and known.keys() <= fields.keys()):
            values = read_data(view, known, None if assigned is None else reserved)

        if values.read_again is not None and row is not None:
            values = values.read_again(row)

        if row is not None or assigned is not None:
            _check_keys(view, values, row, assigned or {})

        if not later and (fresh or assigned is not None):
            _check_rule(view, values, fresh, assigned or {})

        shown = {}

        for name in filter(data.__contains__, fields):
            field, given = fields[name], data[name]
            sent = given.value if isinstance(given, JSONText) else given

            if name in later:
                shown[name] = later[name]
            elif name not in view.readable:
                # As it was sent, since the schema may add to it what is stored.
                shown[name] = show(to_json(sent))
            elif (value := values.get(field.attribute)) is None:
                shown[name] = show(None if field.attribute in values else sent)
            else:
                [value] = as_operands(view, [field], [value])
                shown[name] = show(to_json(field.show(value) if field.show else value))

        return shown

    def _stored(
        self, view: CallerView, keys: list[list[Any]], changed: Collection[str] = ()
    ) -> Iterator[tuple[Record, dict[str, Any]]]:
        """Yield each row's record, and the stored values that the caller may read."""
        entity, label, stored, count = view.entity, [], [], 0

        if view.reach(entity, "get", view.ctx) is not None:
            label = [
                name
                for name, field in view.readable.items()
                # A hybrid may differ on each read, and would never be approved.
                if field.column is not None and field not in entity.key
            ][:_LABEL_FIELDS]
            stored = [n for n in view.readable if n in label or n in changed]

        for id, values in _read(view, stored, keys, lock=True):
            self._source(view, changed, stored).rows[id] = digest_of(values)
            known_as = {
                name: show(values[name], _LABEL_LENGTH)
                for name in label
                if name not in changed
            }
            shown = None if entity.declared.kind == "globals" else show(json.loads(id))
            count += 1
            yield Record(shown, known_as, []), values

        if count < len(keys):
            raise not_found(entity)

    def _source(
        self, view: CallerView, shown: Collection[str], stored: list[str]
    ) -> Source:
        kind, name = view.entity.declared.kind, view.entity.name
        source = self._sources.setdefault(
            (kind, name, *stored), Source(kind, name, [], stored, {})
        )
        source.fields = sorted({*source.fields, *stored, *shown})
        return source

    def _cascades(self, view: CallerView) -> list[str | None]:
        """Name what goes with a record. A count would reveal hidden rows."""
        names: dict[str | None, None] = {}
        relations = {
            relation.target: name
            for name, (relation, _) in view.relations().items()
            if name in view.entity.mapper.relationships
            and view.entity.mapper.relationships[name].cascade.delete
        }

        for table in _cascaded_tables(view.entity.mapper):
            seen = [
                entity
                for entity in self._releases.entities
                if table in entity.mapper.tables and view.reach(entity, "get", view.ctx)
            ]
            names[relations.get(seen[0], seen[0].name) if seen else None] = None

            for entity in seen[:1]:
                key = entity.declared.kind, entity.name
                self._sources.setdefault(key, Source(*key, [], [], {}))

        return sorted(names, key=lambda name: (name is None, name))


def _global_row(view: CallerView, given: Any) -> Any:
    expects_none = given in (NO_VERSION, str(NO_VERSION))
    version = NO_VERSION if expects_none else read_version(view, given)

    if (row := lock_row(view, (), "update", version)) is None:
        if view.decision("read") is not False:
            get_global(view)  # Raises if there is a row after all, which is hidden.

        if version not in (None, NO_VERSION):
            raise stale()

    return row


def _check_keys(
    view: CallerView, values: Values, row: Any, assigned: Mapping[str, Any]
) -> None:
    """Check the foreign keys that would be written, on a stand-in for the row."""
    references = view.entity.references
    before: dict[str, Any] = (
        {
            name: None
            for each in references
            for name in (*each.attributes, *each.chosen_by)
        }
        if row is None
        else columns_of(view, row)
    )
    seen = {field.attribute for field in view.readable.values()}
    written = {
        name
        for name in values.keys() & before.keys()
        if values[name] != before[name] or name not in seen
    }
    stand_in = SimpleNamespace(**{**before, **values, **assigned})
    check_references(view, stand_in, references_to_check(view, values), written)


def _check_rule(
    view: CallerView, values: Values, keys: Sequence[Any], assigned: Mapping[str, Any]
) -> None:
    """Refuse values that are certain to fail the rule of a create, or of these rows.

    The values take their columns' places in each part of the rule that must hold. One
    with a subquery, or a column whose value isn't known yet, is left to the write.
    """
    action, mapper = "update" if keys else "create", view.entity.mapper
    new = {**values, **assigned}

    if isinstance(rule := view.rows(action), bool) or _app_takes_part(
        view, action, new
    ):
        return

    known: Any = {}

    for name, column in mapper.columns.items():
        if not isinstance(column, sa.Column):
            continue

        if name in new:
            # A default may yet take the place of None.
            if (keys or new[name] is not None) and values.instance is None:
                known[column] = _stand_in(view, column, new[name])
        elif keys and column is not mapper.version_id_col:
            if column.onupdate is None and column.server_onupdate is None:
                known[column] = column

    def is_known(element: Any) -> bool:
        if isinstance(element, sa.ColumnClause):
            return known.get(element) is not None

        if isinstance(element, sa.BindParameter):
            return not element.required  # A listener of the app's gives it a value.

        return not isinstance(element, sa.ScalarSelect | sa.TextClause)

    parts: Any = (
        rule.get_children()
        if getattr(rule, "operator", None) is operators.and_
        else [rule]
    )
    conditions = [
        visitors.replacement_traverse(part, {}, known.get)
        for part in parts
        if all(map(is_known, visitors.iterate(part)))
    ]

    if not conditions:
        return

    if keys:
        view.assume(action, sa.and_(*conditions))
        admits = rule_admits(view, keys, action)
    else:
        admitted = sa.case((sa.and_(*conditions), 1), else_=0)
        admits = bool(view.connection().scalar(sa.select(admitted)))

    if not admits:
        raise refused_values(action)


def _app_takes_part(view: CallerView, action: str, names: Collection[str]) -> bool:
    """Whether the app's code may set other values than these attributes are given."""
    declared, mapper = view.entity.declared, view.entity.mapper
    event = "before_update" if action == "update" else "before_insert"
    return (
        declared.before_write is not None
        or action in declared.perform
        or (action == "create" and not has_stock_constructor(view))
        or any(name not in mapper.column_attrs for name in names)
        or any(mapper.class_manager[name].dispatch.set for name in names)
        or has_foreign_listeners(mapper, [event])
        or has_foreign_listeners(view.session, ["before_flush"])
    )


def _stand_in(view: CallerView, column: sa.Column[Any], value: Any) -> Any:
    """Return SQL that compares as the column would with this value, or ``None``."""
    kind = type_variant(column.type, view.dialect)

    if type(kind) not in _EXACT_TYPES or getattr(kind, "collation", None):
        return None

    if not isinstance(value, str | int | Decimal | UUID | Enum | None):
        return None

    # There, only the column itself has its table's collation.
    if view.dialect.name in MYSQL:
        no_value = sa.select(column).where(sa.false()).correlate(None)
        return sa.func.coalesce(sa.literal(value, kind), no_value.scalar_subquery())

    return sa.cast(sa.literal(value, kind), kind)


def _step_numbers(given: Any) -> set[int]:
    if (number := step_number(given)) is not None:
        return {number}

    if isinstance(given := decode_text(given), Mapping):
        given = list(given.values())

    parts = given if isinstance(given, list) else ()
    return {number for part in parts for number in _step_numbers(part)}


def _cut(value: Value, length: int) -> Value:
    omitted = value.omitted + max(0, len(value.text) - length)
    return Value(value.kind, value.text[:length], omitted)


def _cascaded_tables(root: Mapper[Any]) -> set[Any]:
    """Return the tables in which the ORM or the database deletes along with a row."""
    mappers, found = root.registry.mappers, set[Any]()
    links = {each.secondary for mapper in mappers for each in mapper.relationships}
    pending = [mapper.local_table for mapper in root.self_and_descendants]
    pending += root.tables

    while pending:
        table: Any = pending.pop()
        by_orm = {
            each.mapper.local_table
            for mapper in mappers
            if table in mapper.tables
            for each in mapper.relationships
            if each.cascade.delete
        }
        by_database = {
            other
            for other in root.registry.metadata.tables.values()
            for key in other.foreign_keys
            if (key.ondelete or "").upper() == "CASCADE"
            and key.target_fullname.rpartition(".")[0] == getattr(table, "fullname", "")
            # The rest of the same object, under joined inheritance.
            and not any(
                {table, other} <= {*m.tables} for m in mappers if table != other
            )
        }
        pending += (new := (by_orm | by_database - links) - found)
        found |= new

    return found


def _read(
    view: CallerView,
    names: Sequence[str],
    keys: Sequence[Any],
    *,
    lock: bool = False,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the id, as JSON, and these fields of each row that is readable."""
    entity = view.entity
    shape = Shape(entity, [*entity.key, *(view.readable[name] for name in names)])
    rows = shape.statement.where(*view.conditions("read"))
    rows = rows.order_by(*(field.expression for field in entity.key))
    # InnoDB locks all that it scans, and may scan for several keys.
    size = 1 if lock and view.dialect.name in MYSQL else _ROWS_PER_QUERY

    for start in range(0, len(keys), size):
        some = (
            equal_to(entity.key, k, view.dialect) for k in keys[start : start + size]
        )
        statement = rows.where(sa.or_(*(sa.and_(*each) for each in some)))
        found = shape.fetch(
            view.session, locked(view, statement) if lock else statement
        )

        for record in to_json(shape.records(found)):
            yield json.dumps(id_of(entity, record)), {n: record[n] for n in names}


def compare(
    change: Change, ctx: Context, *, is_own: bool
) -> Literal["same", "changed", "unreadable"]:
    """Read all that a change shows again, as the person who is to see it.

    :param is_own: Whether it was made for them, so that its new values are their own.
    """
    result: Literal["same", "changed"] = "same"
    releases = ctx._endpoint.catalog.releases

    for source in change.sources:
        if is_own and not source.stored:
            continue

        entity = releases.registry.entities[source.kind].get(source.collection)

        if entity is None or entity not in releases.entities:
            return "unreadable"

        view = releases.view(releases.entities[entity], "get", ctx)

        if (
            view.decision("read") is False
            or not view.readable.keys()
            >= {*(source.stored if is_own else source.fields)}
            or (source.stored and view.reach(entity, "get", ctx) is None)
        ):
            return "unreadable"

        keys = [read_id(entity, json.loads(id)) for id in source.rows]
        found = _read(view, source.stored, keys)
        digests = {id: digest_of(values) for id, values in found}

        if digests.keys() != source.rows.keys():
            return "unreadable"

        if digests != source.rows:
            result = "changed"

    return result
