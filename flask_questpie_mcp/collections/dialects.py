"""SQL that means the same on SQLite, PostgreSQL and MariaDB.

**Comparisons** allow for each database's collation, and for how it stores a value.

**Search** finds a word if its :func:`fold` is part of the text's, so case and accents
don't matter. Folding follows Unicode's tables, and can make several letters of one
character: ``ß`` is ``ss``, and ``ﬁ`` is ``fi``. No database folds that way, so each
gets there differently. On each, a text must be found by any of its own words.

- SQLite calls :func:`fold` itself, which takes time linear in the text.
- PostgreSQL strips the text's accents, and matches a regular expression that lists each
  letter's other variants. A trigram index can serve that, since they are few.
- MariaDB can't normalize. Its expression also lists the accented letters, and the
  decomposed spellings.

**Time zones.** A naive column holds the time of ``MCP_TIMEZONE``, and any other holds
UTC. Values and filters are converted in Python, so SQL converts only to name the period
of a value in UTC. Neither SQLite nor, as usually installed, MariaDB knows any zone by
name. MySQL's ``TIMESTAMP`` is read and written in the session's zone. That belongs to
the app and is never changed, so the server converts those values, in SQL.

**Sizes.** Drivers buffer a whole result, so a value that must not be read must not be
sent. :func:`capped` measures it in SQL, and gives NULL for one that is too large.

**JIT.** Nested subqueries inflate PostgreSQL's estimate of the cost, even on tiny
tables. Its JIT compiler then takes seconds for each relation, and ignores a cancel
request meanwhile. :func:`limit_jit` turns it off for such a query.

**Limits.** On MariaDB, the periods of a column in UTC follow the zone's changes from
1900 to 2100. A ``TIMESTAMP`` can't be written in the second occurrence of an hour that
the session's zone repeats, and a filter's value there may be an hour off. A
``TypeDecorator`` that converts a ``TIMESTAMP`` is left to handle the zone itself.
"""

from __future__ import annotations

import datetime as dt
import inspect
import operator
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple
from unicodedata import is_normalized, normalize

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Mapper, Session
from sqlalchemy.sql.compiler import SQLCompiler

from ..db.drivers import MYSQL, SQLITE_SEARCH
from .kinds import base_type, is_single, to_single

if TYPE_CHECKING:
    from .access import CallerView
    from .fields import Field


Condition = sa.ColumnElement[bool]
#: A text pattern: literal characters, and these two wildcards.
Pattern = Sequence[str | int]
ANY_TEXT, ANY_CHARACTER = 0, 1


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}
_SIGMAS = ("\u03c3", "\u03c2", "\u03a3")
_SQLITE_CLOCK = re.compile(r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d\.\d{6}")


@dataclass(frozen=True)
class Parameter:
    """Stands for a value that is given when the statement runs."""

    name: str


def takes_parameter(how: str, value: Any, dialect: sa.Dialect) -> bool:
    """Whether the comparison has the same SQL for every value of this type."""
    if how != "in" and how not in COMPARISONS:
        return False

    first = value[0] if how == "in" else value
    return dialect.name != "sqlite" or not isinstance(first, datetime | time)


def bound_value(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Any:
    """Return what to give for the :class:`Parameter` that stands for a value."""
    if how == "in":
        return [_as_stored(field, each, dialect) for each in value]

    return _as_stored(field, value, dialect)


def compare(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Condition:
    """``how`` is ``eq``, ``gt``, ``gte``, ``lt`` or ``lte``."""
    if text := _sqlite_clock(field, value, dialect):
        return _compare_clock(field, how, text)

    bound = _bind(field, how, value, dialect)
    condition: Condition = COMPARISONS[how](field.expression, bound)
    return condition


def one_of(
    field: Field, values: list[Any] | Parameter, dialect: sa.Dialect
) -> Condition:
    if isinstance(values, list) and values and _sqlite_clock(field, values[0], dialect):
        return sa.or_(*(compare(field, "eq", value, dialect) for value in values))

    condition: Condition = field.expression.in_(_bind(field, "in", values, dialect))
    return condition


def is_null(field: Field) -> Condition:
    condition: Condition = field.expression.is_(None)

    # SQLAlchemy stores None as JSON's null, and results can't tell the two apart.
    if isinstance(base_type(field.sql_type), sa.JSON):
        return sa.or_(condition, sa.cast(field.expression, sa.Text) == "null")

    return condition


def matches(
    field: Field, pattern: Pattern, ignore_case: bool, dialect: sa.Dialect
) -> Condition:
    text: sa.ColumnElement[str] = sa.type_coerce(field.expression, sa.String)

    if dialect.name in MYSQL:
        text = _exact_text(text)
    elif dialect.name == "postgresql":
        text = sa.cast(text, sa.Text)  # What is text elsewhere may be a UUID here.

    # The capital sigma has two small forms, and each database knows just one.
    if ignore_case and any(part in _SIGMAS for part in pattern):
        pattern = [_SIGMAS[0] if part in _SIGMAS else part for part in pattern]

        for sigma in _SIGMAS[1:]:
            text = sa.func.replace(text, sigma, _SIGMAS[0], type_=sa.String)

    like = "".join(map(_like_part, pattern))

    # SQLite's LIKE ignores case for ASCII, and only for ASCII.
    if dialect.name == "sqlite" and not (ignore_case and like.isascii()):
        glob = "".join(_glob_part(part, ignore_case) for part in pattern)
        return _interruptible(text.bool_op("GLOB")(glob), pattern)

    if dialect.name == "sqlite":
        return _interruptible(text.ilike(like, escape="/"), pattern)

    return (text.ilike if ignore_case else text.like)(like, escape="/")


def _exact_text(text: Any) -> sa.ColumnElement[str]:
    """MariaDB's usual collations ignore both case and accents."""
    return sa.cast(text, mysql.CHAR(charset="utf8mb4")).collate("utf8mb4_bin")


def _interruptible(match: Condition, pattern: Pattern) -> Condition:
    """Let SQLite check the deadline between two slow matches on one row.

    It checks only at certain jumps, and each branch of a ``CASE`` ends in one. A
    pattern with no wildcard before its end is fast, and may use an index.
    """
    if ANY_TEXT not in pattern[:-1]:
        return match

    yes, no = (sa.literal_column(each, sa.Integer()) for each in "10")
    return sa.case((yes, yes), (no, no), value=match) == yes


def _like_part(part: str | int) -> str:
    if isinstance(part, int):
        return "%_"[part]

    return f"/{part}" if part in "%_/" else part


def _glob_part(part: str | int, ignore_case: bool) -> str:
    if isinstance(part, int):
        return "*?"[part]

    cases = {part, part.lower(), part.upper()} if ignore_case else {part}
    members = "".join(sorted(case for case in cases if len(case) == 1))
    return f"[{members}]" if len(members) > 1 or part in "*?[" else part


def _bind(field: Field, how: str, value: Any, dialect: sa.Dialect) -> Any:
    type_, expanding = _operand_type(field), how == "in"

    if isinstance(value, Parameter):
        return sa.bindparam(value.name, type_=type_, expanding=expanding)

    value = bound_value(field, how, value, dialect)
    return sa.bindparam(None, value, type_, expanding=expanding, unique=True)


def _operand_type(field: Field) -> Any:
    # PostgreSQL would reject an operand that doesn't fit the column's type.
    own = field.sql_type
    return sa.BigInteger() if isinstance(own, sa.Integer) else own


def _as_stored(field: Field, value: Any, dialect: sa.Dialect) -> Any:
    """Round to a column's single precision, or a stored 0.1 would not equal 0.1."""
    if dialect.name == "mysql" and isinstance(own := field.sql_type, sa.Float):
        # A DOUBLE(6, 2) rounds the fraction apart, so its -0.1 is -1 + 0.9.
        if (scale := own.scale) and round(value, scale) == value:
            whole, fraction = divmod(float(value), 1)
            value = whole + round(fraction * 10**scale) / 10**scale

    single = field.column is not None and is_single(field.sql_type, dialect)
    return to_single(float(value)) if single else value


def _sqlite_clock(field: Field, value: Any, dialect: sa.Dialect) -> str | None:
    """Return the text that SQLAlchemy stores in SQLite for a time or a datetime."""
    if dialect.name != "sqlite" or not isinstance(value, datetime | time):
        return None

    store = field.sql_type.dialect_impl(dialect).bind_processor(dialect)
    text = store(value) if store else None
    return text if isinstance(text, str) and _SQLITE_CLOCK.fullmatch(text) else None


def _compare_clock(field: Field, how: str, longest: str) -> Condition:
    """Compare with a timestamp, in whichever format it was stored.

    SQLite stores timestamps as text. SQLAlchemy writes six decimals, while SQLite's own
    functions and other programs write three or none, and some add ``T`` and ``Z``. All
    forms of one timestamp sort between its shortest and its longest.
    """
    raw = sa.type_coerce(field.expression, sa.String)
    text = sa.func.rtrim(sa.func.replace(raw, "T", " "), "Z", type_=sa.String)
    shortest = longest.rstrip("0").removesuffix(".")
    day, dated, _ = longest.partition(" ")
    parts: list[Condition] = []

    if dated:
        # A bare date is midnight. The bounds on the day are what an index can use.
        shortest = shortest.removesuffix(" 00:00:00")

        if shortest == day and how in ("gte", "lt"):
            return raw >= day if how == "gte" else raw < day

        parts += [raw >= day] if how in ("eq", "gt", "gte") else []
        parts += [raw < f"{day}U"] if how in ("eq", "lt", "lte") else []

    if how == "eq":
        return sa.and_(*parts, text.between(shortest, longest))

    edge = shortest if how in ("gte", "lt") else longest
    return sa.and_(*parts, COMPARISONS[how](text, edge))


_ACCENT = "[\u0300-\u036f]"
#: Characters that people type as plainer ones, but that Unicode does not decompose.
_PLAIN_LETTERS = {
    **{"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ŧ": "t", "\u0131": "i"},
    **{"æ": "ae", "œ": "oe", "\u2019": "'"},
}
#: Normalizing a run of combining marks takes quadratic time, so runs are cut.
_LONG_RUN = re.compile(r"([^\w\x00-\u02ff]{30})")
#: Unicode has no case and no canonical decomposition beyond its first three planes.
_PLANES = 0x30000
#: ``sss`` is also ``ßs`` and ``sß``, and the ways to spell a longer run soon get out of
#: hand. They are listed for this many letters at a time.
_MAX_RUN = 4


def fold(text: str) -> str:
    """Return the text in lower case and without accents."""
    if text.isascii():
        return text.lower()

    text = _without_accents(text).casefold()

    for letter, plain in _PLAIN_LETTERS.items():
        text = text.replace(letter, plain)

    return text


def _without_accents(text: str) -> str:
    return "".join(
        normalize("NFC", re.sub(_ACCENT, "", normalize("NFD", piece)))
        for piece in _LONG_RUN.split(text)
    )


def prepare_sqlite(connection: sa.Connection) -> None:
    """Define the function that :func:`word_test` uses on SQLite."""
    if SQLITE_SEARCH not in connection.info:
        driver: Any = connection.connection.driver_connection
        driver.create_function(SQLITE_SEARCH, 2, _has_word)
        connection.info[SQLITE_SEARCH] = True


def _has_word(text: str | None, folded: str) -> bool:
    return text is not None and folded in fold(text)


def word_test(word: str, dialect: sa.Dialect) -> Callable[[Any], Condition]:
    """Return a function that makes the condition that an expression has this word."""
    if dialect.name == "sqlite":
        search, folded = getattr(sa.func, SQLITE_SEARCH), fold(word)
        return lambda text: search(sa.cast(text, sa.Text), folded, type_=sa.Boolean)

    if dialect.name == "postgresql":
        pattern = _pattern(word, _stripped_letter)
        return lambda text: _indexed_text(text).regexp_match(pattern)

    # A syllable is not found in a longer one. Marks may be stored in any order, and
    # the word as it was typed has at least one of those.
    last = fold(word)[-1]
    longer = [x for x in _tables().endings if len(normalize("NFC", last + x)) == 1]
    end = f"(?!{_one_of(longer)})" if longer else ""
    pattern = f"(?:{_pattern(word, _stored_letter)}|{re.escape(word)}){end}"

    if dialect.name not in MYSQL:
        return lambda text: sa.cast(text, sa.Text).regexp_match(pattern)

    return lambda text: _exact_text(text).regexp_match(pattern)


def _indexed_text(expression: Any) -> sa.ColumnElement[str]:
    """The manual gives this expression for an index, so it must not change."""
    sql: Any = sa.literal_column
    text = sa.func.normalize(sa.cast(expression, sa.Text), sql("NFD"))
    accents = sql(r"E'[\u0300-\u036f]'")
    bare = sa.func.regexp_replace(text, accents, sql("''"), sql("'g'"))
    return sa.func.lower(sa.func.normalize(bare, sql("NFC")), type_=sa.Text())


def _pattern(word: str, letter: Callable[[list[str]], str]) -> str:
    """Return a regular expression for the spellings of a word.

    :param letter: Returns the expression for one of several characters.
    """
    folded, variants = fold(word), _tables().variants
    size = len(folded)
    # The characters that can stand for 'folded[start:end]', by start and then by end.
    steps = [{i + 1: [x, *variants.get(x, ())]} for i, x in enumerate(folded)]

    # A character may reach beyond either end of the word: 'stras' is in 'Straße'.
    for letters in _tables().expansions:
        for at in range(1 - len(letters), size):
            start, end = max(at, 0), min(at + len(letters), size)

            if folded[start:end] == letters[start - at : end - at]:
                steps[start].setdefault(end, []).extend(variants[letters])

    def between(start: int, stop: int) -> str:
        ways = [
            letter(characters) + (between(end, stop) if end < stop else "")
            for end, characters in steps[start].items()
            if end <= stop
        ]
        return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"

    parts, start, stop = [], 0, 0

    # Cut only between the word's own characters, so that its own spelling remains.
    for character in _without_accents(word):
        stop += len(fold(character))

        if stop - start >= _MAX_RUN or max(map(max, steps[start:stop])) == stop:
            parts.append(between(start, stop))
            start = stop

    return "".join(parts)


def _stripped_letter(characters: list[str]) -> str:
    # In the C locale, 'lower' changes only ASCII.
    gone = re.compile(f"{_ACCENT}|[A-Z]")
    return _one_of(x for x in characters if not gone.search(normalize("NFD", x)))


def _stored_letter(characters: list[str]) -> str:
    whole = f"{_one_of(characters)}{_ACCENT}*"
    first = characters[0]

    if first != fold(first) or len(parts := normalize("NFD", first)) == 1:
        return whole

    start = _stored_letter([normalize("NFC", parts[:-1])])
    return f"(?:{whole}|{start}{parts[-1]}{_ACCENT}*)"


def _one_of(characters: Iterable[str]) -> str:
    return f"[{''.join(map(re.escape, dict.fromkeys(characters)))}]"


class _Tables(NamedTuple):
    #: The other characters that fold to each letter, or to each run of letters.
    variants: dict[str, list[str]]
    #: The keys of ``variants`` that are runs, such as ``ss``.
    expansions: list[str]
    #: What joins the character before it without being an accent, as in Hangul.
    endings: list[str]


@cache
def _tables() -> _Tables:
    variants, endings = defaultdict(list), set()

    for each in map(chr, range(1, _PLANES)):
        if (
            each != each.casefold()
            or each in _PLAIN_LETTERS
            or not is_normalized("NFD", each)
        ):
            if (folded := fold(each)) == each:
                endings.add(normalize("NFD", each)[-1])
            else:
                variants[folded].append(each)

    return _Tables(dict(variants), [x for x in variants if len(x) > 1], sorted(endings))


_UTC: Any = sa.literal_column("'+00:00'")
_SESSION_ZONE: Any = sa.literal_column("@@session.time_zone")
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.timezone.utc)
_NOW = re.compile(r"(now|current_timestamp|localtimestamp)(\(\d?\))?", re.IGNORECASE)
#: The names by which Python code asks for the time in a zone.
_ZONE_CALLS = {"ZoneInfo", "astimezone", "gettz", "localize", "pytz"}
_QUARTER_HOUR = dt.timedelta(minutes=15)
_MAX_OFFSET = dt.timedelta(hours=14)


class UTCTimestamp(sa.TypeDecorator[dt.datetime]):
    """Select and compare a ``TIMESTAMP`` as naive UTC. Its index remains usable."""

    impl = sa.TIMESTAMP
    cache_ok = True

    def bind_expression(self, bindparam: Any) -> Any:
        return _from_utc(bindparam)

    def column_expression(self, column: Any) -> Any:
        # Unlike a local time, this is unambiguous in the hour when clocks go back.
        seconds = sa.func.unix_timestamp(column)
        # Zero is the zero date, not 1970.
        seconds = sa.func.nullif(seconds, sa.literal_column("0"))
        micros = seconds * sa.literal_column("1000000")
        epoch: Any = sa.literal_column("TIMESTAMP '1970-01-01 00:00:00'")
        unit: Any = sa.literal_column("MICROSECOND")
        return sa.func.timestampadd(unit, micros, epoch, type_=sa.DateTime)


def to_session_zone(session: Session, mapper: Mapper[Any], value: Any) -> Any:
    """Convert naive UTC to what the model's attribute holds.

    Return ``None`` for the second of two moments that have the same local time.
    """
    local = _evaluate(session, mapper, _from_utc(value))
    return local if from_session_zone(session, mapper, local) == value else None


def from_session_zone(session: Session, mapper: Mapper[Any], value: Any) -> Any:
    """Convert what the model's attribute holds to naive UTC."""
    return _evaluate(session, mapper, sa.func.convert_tz(value, _SESSION_ZONE, _UTC))


def utc_to_zone(moment: Any, zone: dt.tzinfo, connection: sa.Connection) -> Any:
    """Return SQL for a naive time in UTC, as the clocks of a zone show it."""
    dialect, func, sql = connection.dialect.name, sa.func, sa.literal_column

    if dialect == "sqlite":
        name = f"questpie_mcp_{str(zone).encode().hex()}"

        if name not in connection.info:
            driver: Any = connection.connection.driver_connection
            driver.create_function(name, 1, partial(_local_text, zone))
            connection.info[name] = True

        # Without its fraction, which SQLite would round up.
        return getattr(func, name)(func.strftime("%s", func.substr(moment, 1, 19)))

    if dialect not in MYSQL:
        return func.timezone(str(zone), func.timezone("UTC", moment))

    # INTERVAL counts the changes up to the moment, and ELT takes the offset after them.
    changes, offsets = _offset_changes(zone)
    seconds = func.to_seconds(moment) - func.to_seconds(sql("'1970-01-01'"))
    offset = func.elt(func.interval(seconds, sql(changes)) + sql("1"), sql(offsets))
    return func.timestampadd(sql("SECOND"), offset, moment)


def _local_text(zone: dt.tzinfo, seconds: str | None) -> str | None:
    if seconds is None:
        return None

    moment = _EPOCH + dt.timedelta(seconds=int(seconds))

    with suppress(OverflowError):
        moment = moment.astimezone(zone)

    return moment.date().isoformat()


@cache
def _offset_changes(zone: dt.tzinfo) -> tuple[str, str]:
    """List when a zone's offset changes from 1900 to 2100, and the offsets around."""

    def offset(seconds: int) -> int:
        found = (_EPOCH + dt.timedelta(seconds=seconds)).astimezone(zone).utcoffset()
        return int(found.total_seconds()) if found else 0

    start, stop, step = -2_208_988_800, 4_133_980_800, 3 * 86_400
    changes, offsets = [start], [offset(start)] * 2

    for end in range(start, stop, step):
        if offset(end) != offsets[-1]:
            span = range(end - step, end + 1)
            at = bisect_left(span, True, key=lambda each: offset(each) != offsets[-1])
            changes.append(span[at])
            offsets.append(offset(end))

    return ", ".join(map(str, changes)), ", ".join(map(str, offsets))


def database_time(engine: sa.Engine) -> Any:
    """Return the naive time that a server's default stores, if the server answers."""
    if engine.name == "sqlite":
        return dt.datetime.now(dt.timezone.utc)

    with suppress(sa.exc.SQLAlchemyError), engine.connect() as connection:
        return connection.scalar(
            sa.select(sa.literal_column("LOCALTIMESTAMP", sa.DateTime))
        )

    return None


def default_offsets(
    column: Any, dialect: str, clock: Callable[[], Any]
) -> Iterator[dt.timedelta]:
    """Yield the offset from UTC of each clock that a column's defaults store.

    :param clock: Returns :func:`database_time`.
    """
    for default in (column.default, column.onupdate, column.server_default):
        given: Any = getattr(default, "arg", None)
        sample = None

        if getattr(default, "is_callable", False):
            with suppress(Exception):  # It needs a request, or the row.
                sample = given(None)

            # PostgreSQL stores an aware value as the session's clock shows it.
            by_database = dialect == "postgresql" and getattr(sample, "tzinfo", None)
        else:
            by_database = _NOW.fullmatch(str(given))

        if by_database:
            sample = clock()

        if not isinstance(sample, dt.datetime):
            continue

        now = dt.datetime.now(dt.timezone.utc)
        ahead = sample.replace(tzinfo=dt.timezone.utc) - now
        offset = round(ahead / _QUARTER_HOUR) * _QUARTER_HOUR
        known = (now.utcoffset(), now.astimezone().utcoffset(), sample.utcoffset())

        if abs(ahead - offset).total_seconds() > 10 or abs(offset) > _MAX_OFFSET:
            continue

        # An expiry in an hour looks just like Rome's clock, so it takes more evidence.
        if by_database or offset in known or _names_a_zone(given):
            yield offset


def _names_a_zone(function: Any, depth: int = 3) -> bool:
    """Whether a function, or one that it calls, refers to a zone other than UTC."""
    if not depth or not inspect.isfunction(function := inspect.unwrap(function)):
        return False

    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # A variable that is not assigned yet.
        return False

    used = {**found.globals, **found.nonlocals}
    return not _ZONE_CALLS.isdisjoint((*used, *function.__code__.co_names)) or any(
        str(each) != "UTC"
        if issubclass(type(each), dt.tzinfo)
        else type(each) is type(function) and _names_a_zone(each, depth - 1)
        for each in used.values()
    )


def _from_utc(value: Any) -> Any:
    return sa.func.convert_tz(value, _UTC, _SESSION_ZONE)


def _evaluate(session: Session, mapper: Mapper[Any], expression: Any) -> Any:
    with session.no_autoflush:
        return session.scalar(sa.select(expression), bind_arguments={"mapper": mapper})


MAX_VALUE_BYTES = sa.bindparam("questpie_mcp_max_value_bytes", type_=sa.BigInteger())
#: No cursor can hold sort values of this many bytes.
MAX_CURSOR_BYTES = 2_000

#: A column that the database limits to this length is not worth measuring.
_SHORT = 255
_DIALECTS = ("sqlite", "postgresql", *MYSQL)
_BINARY = (sa.LargeBinary, sa.BINARY, sa.VARBINARY)
_FIXED_SIZE = (
    *(sa.Boolean, sa.Integer, sa.Numeric, sa.Float, sa.Enum, sa.Uuid),
    *(sa.Date, sa.DateTime, sa.Time, sa.Interval),
)


def may_be_large(expression: Any, dialect: sa.Dialect) -> bool:
    """Whether the expression needs measuring, and this database can measure it."""
    stored = base_type(expression.type, dialect)

    if isinstance(stored, _FIXED_SIZE) or dialect.name not in _DIALECTS:
        return False

    # SQLite enforces no length, and the others none on TEXT and BLOB.
    if dialect.name == "sqlite" or isinstance(stored, sa.Text | sa.LargeBinary):
        return True

    # A hybrid such as 'title + body' has the type of its first operand.
    is_column = isinstance(expression.expression, sa.Column)
    return not (is_column and 0 < (getattr(stored, "length", None) or 0) <= _SHORT)


def total_size(expressions: Iterable[Any]) -> Any:
    """Return SQL for the bytes that these values take together."""
    return _TotalSize(sa.tuple_(*expressions), type_=sa.BigInteger())


def capped(expression: Any) -> Any:
    """Return SQL for a value, or NULL if over the parameter ``MAX_VALUE_BYTES``."""
    return _cap(_Capped, expression)


def capped_for_cursor(expression: Any) -> Any:
    """Return SQL for a value, or NULL if it is over ``MAX_CURSOR_BYTES``."""
    return _cap(_CappedForCursor, expression)


def allow_null(expression: Any) -> Any:
    """Return the expression, for a query in which a NOT NULL column may be NULL."""
    type_ = _nullable_type(expression.expression)
    return sa.type_coerce(expression, type_) if type(type_) is _PassNull else expression


def _cap(element: type[_Capped], expression: Any) -> Any:
    column = expression.expression
    return element(column, type_=_nullable_type(column))


def _nullable_type(column: Any) -> Any:
    own = column.type
    is_custom = isinstance(own, sa.TypeDecorator) and not isinstance(own, sa.Interval)
    return (
        _PassNull(own) if is_custom and not getattr(column, "nullable", True) else own
    )


# These expand when they are compiled. Written out in the statement, their SQL would be
# traversed for a cache key on every execution, which slows a small page by a third.
class _TotalSize(sa.UnaryExpression[int]):
    inherit_cache = True


class _Capped(sa.UnaryExpression[Any]):
    inherit_cache = True
    max_bytes: Any = MAX_VALUE_BYTES


class _CappedForCursor(_Capped):
    inherit_cache = True
    max_bytes = sa.literal_column(str(MAX_CURSOR_BYTES))


@compiles(_TotalSize)
def _compile_total_size(element: Any, compiler: SQLCompiler, **options: Any) -> str:
    zero: Any = sa.literal_column("0")
    sizes = (_size(each, compiler.dialect) for each in element.element.clauses)
    total = reduce(operator.add, (sa.func.coalesce(size, zero) for size in sizes))
    return compiler.process(total, **options)


@compiles(_Capped)
def _compile_capped(element: _Capped, compiler: SQLCompiler, **options: Any) -> str:
    fits = _size(element.element, compiler.dialect) <= element.max_bytes
    return compiler.process(sa.case((fits, element.element)), **options)


def _size(expression: Any, dialect: sa.Dialect) -> Any:
    is_binary = isinstance(base_type(expression.type, dialect), _BINARY)

    if dialect.name == "postgresql" and not is_binary:
        expression = sa.cast(expression, sa.Text)
    elif dialect.name == "sqlite" and (dialect.server_version_info or ()) < (3, 43):
        # There is no octet_length, so SQLite itself loads a text to measure it.
        blob = expression if is_binary else sa.cast(expression, sa.LargeBinary)
        return sa.func.length(blob, type_=sa.Integer())

    return sa.func.octet_length(expression, type_=sa.Integer())


class _PassNull(sa.TypeDecorator[Any]):
    """Keeps NULL away from the type of a NOT NULL column, which may not expect it."""

    impl = sa.types.NullType
    cache_ok = True

    def __init__(self, wrapped: Any) -> None:
        self.impl = self.wrapped = wrapped

    def result_processor(
        self, dialect: sa.Dialect, coltype: Any
    ) -> Callable[[Any], Any] | None:
        process = super().result_processor(dialect, coltype)

        if process is None:
            return None

        return lambda value: None if value is None else process(value)


#: Up to this many relations, a query is not worth another round trip.
MAX_JIT_RELATIONS = 3

_OFF = sa.select(sa.func.set_config("jit", "off", sa.true()))


def limit_jit(view: CallerView, relations: int) -> None:
    """Call this for each relation that a query follows, with their number so far.

    Once they are too many, JIT is off for the rest of the transaction.
    """
    if relations != MAX_JIT_RELATIONS + 1 or view.dialect.name != "postgresql":
        return

    connection = view.session.connection({"mapper": view.entity.mapper, "clause": _OFF})

    if (connection.dialect.server_version_info or ()) >= (11,):
        connection.execute(_OFF)
