"""Every column type of SQLAlchemy's dialects and SQLAlchemy-Utils, with values."""

import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import pathlib
import sqlite3
import uuid
import warnings
import zlib
from decimal import Decimal
from typing import Any

import marshmallow as ma
import pydantic
import sqlalchemy as sa
import sqlalchemy_utils as utils
from sqlalchemy.dialects import mysql, sqlite
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy_utils.types.encrypted.encrypted_type import AesGcmEngine, FernetEngine

LITE, PG, MY = "sqlite", "postgresql", "mariadb"


@dataclasses.dataclass
class Case:
    """A type, and two values as ``get`` shows them. No values: it is refused."""

    type: Any
    values: list | None = None
    on: tuple[str, ...] = (LITE, PG, MY)
    #: Whether ``where`` finds a row by its value.
    found: bool = True
    #: A value that both ``data`` and ``where`` must reject.
    bad: Any = None
    #: False if the validators that an auto schema generates reject the values.
    auto: bool = True
    #: What the error for a refused type tells the developer to use.
    fix: str = "mcp_field"


class Level(enum.Enum):
    low = 1
    high = 2


@dataclasses.dataclass
class Point:
    x: int
    y: int


class Options(pydantic.BaseModel):
    since: dt.date


def decorated(impl, bind, load, **attributes):
    """An app's own type, which says nothing about what it holds."""
    body = {
        "impl": impl,
        "cache_ok": True,
        "process_bind_param": lambda self, v, d: None if v is None else bind(v),
        "process_result_value": lambda self, v, d: None if v is None else load(v),
    }
    made = type("Own", (sa.TypeDecorator,), body)()
    vars(made).update(attributes)
    return made


class PathField(ma.fields.String):
    def _deserialize(self, *args, **kwargs):
        return pathlib.PurePath(super()._deserialize(*args, **kwargs))


def encrypted(plain, **options):
    return utils.StringEncryptedType(plain, "key", length=255, **options)


def each(module, names, *case, args=(), **options):
    """A case for each name that this version of SQLAlchemy has."""
    types = (getattr(module, name, None) for name in names.split())
    return [Case(each(*args), *case, **options) for each in types if each]


with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    BINARY_ENCRYPTED = utils.EncryptedType(sa.Unicode, "key")
    DATEUTIL_ZONE = utils.TimezoneType()
    # With python-dateutil 4, the type stores paths that it can't load again.
    NAMES_ZONES = DATEUTIL_ZONE.process_bind_param("Asia/Tokyo", None) == "Asia/Tokyo"

WORDS, WHOLE, BYTES = ["é😀", '{"a"'], [-7, 100], ["AP8=", "aGk="]
HALVES, PRICES, TIMES = [-0.5, 1.25], ["-0.10", "12.34"], ["08:30:00", "23:59:59"]
DAYS, DOCS = ["1999-12-31", "2026-03-01"], [{"a": [1, None]}, ["b"]]
MOMENTS = ["2026-03-01T08:00:00+00:00", "2026-07-01T09:00:00+00:00"]
IDS = [f"{n}0000000-0000-4000-8000-00000000000{n}" for n in (1, 2)]
BIG, ADDRESSES = [2**53, str(2**63 - 1)], ["192.0.2.1", "2001:db8::1"]
NOT_MY, NOT_PG = (LITE, PG), (LITE, MY)
HAS_JSONB = sqlite3.sqlite_version_info >= (3, 45)

SQLALCHEMY = [
    *each(sa, "Integer INTEGER SmallInteger SMALLINT", WHOLE, bad="x"),
    *each(sa, "BigInteger BIGINT", BIG, bad=2**64),
    *each(sa, "Float FLOAT Double DOUBLE_PRECISION REAL", HALVES, bad="x"),
    Case(sa.DOUBLE(), HALVES, NOT_PG),
    *each(sa, "Numeric NUMERIC DECIMAL", PRICES, args=(6, 2), bad="x"),
    *each(sa, "Boolean BOOLEAN", [False, True], bad="x"),
    *each(sa, "String Unicode VARCHAR", WORDS, args=(9,), bad="\x00"),
    *each(sa, "Text TEXT UnicodeText", WORDS),
    *each(sa, "CHAR NCHAR", ["ab", "cd"], args=(2,)),
    Case(sa.NVARCHAR(2), ["ab", "cd"], NOT_PG),
    Case(sa.CLOB(), WORDS, (LITE,)),
    Case(sa.types.NullType(), None, ()),  # No table can have it.
    *each(sa, "Date DATE", DAYS, bad="x"),
    *each(sa, "DateTime TIMESTAMP", MOMENTS, bad="x"),
    Case(sa.DATETIME(), MOMENTS, NOT_PG),
    Case(sa.DateTime(timezone=True), MOMENTS),
    *each(sa, "Time TIME", TIMES, bad="x"),
    Case(sa.Time(timezone=True), TIMES, NOT_PG, bad="08:30:00+02:00"),
    Case(sa.Interval(), [-90.0, 86400.0], bad="x"),
    Case(sa.Uuid(), IDS, bad="x"),
    Case(sa.UUID(), IDS, (PG, MY)),
    Case(sa.Uuid(as_uuid=False), IDS),
    Case(sa.LargeBinary(), BYTES, bad="!"),
    Case(sa.BLOB(), BYTES, NOT_PG),
    *each(sa, "BINARY VARBINARY", BYTES, NOT_PG, args=(2,)),
    Case(sa.Enum("red", "blue", name="hue"), ["red", "blue"], bad="x"),
    Case(sa.Enum(Level), [1, 2], bad=3),
    Case(sa.JSON(), DOCS, found=False),
    Case(sa.ARRAY(sa.Integer), [[1], [2, 3]], (PG,), bad=["x"]),
    Case(sa.PickleType()),
    Case(sa.Integer().with_variant(sa.BigInteger, LITE, PG, MY, "mysql"), BIG),
    Case(sa.BigInteger().with_variant(sa.Integer, LITE), BIG),
    Case(sa.String(1).with_variant(sa.Text, LITE, PG, MY, "mysql"), WORDS, auto=False),
    Case(sa.Text().with_variant(pg.JSONB, PG), DOCS, (PG,), found=False),
    Case(sa.JSON().with_variant(pg.ARRAY(sa.Text), PG), [["a"], ["b"]], (PG,)),
    Case(sa.String(45).with_variant(pg.INET, PG), ADDRESSES),
]
SQLITE = [
    Case(sqlite.DATE(), DAYS, (LITE,)),
    Case(sqlite.DATETIME(), MOMENTS, (LITE,)),
    Case(sqlite.TIME(), TIMES, (LITE,)),
    Case(sqlite.JSON(), DOCS, (LITE,), found=False),
    *each(sqlite, "JSONB", DOCS, (LITE,) if HAS_JSONB else (), found=False),
]
POSTGRESQL = [
    Case(pg.ARRAY(sa.Date), [DAYS[:1], DAYS], (PG,)),
    Case(pg.ARRAY(pg.INET), [ADDRESSES[:1], ADDRESSES], (PG,), bad=["x"]),
    Case(pg.BIT(3), ["010", "110"], (PG,), bad="12"),
    Case(pg.BIT(3, varying=True), ["0", "110"], (PG,), bad="1111"),
    Case(pg.BYTEA(), BYTES, (PG,)),
    Case(pg.CIDR(), ["192.0.2.0/24", "2001:db8::/32"], (PG,), bad="192.0.2.1/24"),
    Case(pg.INET(), ["192.0.2.1", "192.0.2.1/24"], (PG,), bad="fe80::1%eth0"),
    Case(pg.MACADDR(), ["08:00:2b:01:02:03", "ff:00:2b:01:02:03"], (PG,), bad="x"),
    Case(pg.MACADDR8(), [f"0{n}:00:2b:01:02:03:04:05" for n in (1, 2)], (PG,)),
    Case(pg.CITEXT(), WORDS, (PG,)),
    Case(pg.DOMAIN("positive", sa.Integer, check="VALUE > 0"), [1, 2], (PG,)),
    Case(pg.ENUM("red", "blue", name="shade"), ["red", "blue"], (PG,)),
    Case(pg.HSTORE(), [{"a": "1"}, {"b": "2"}], (PG,), found=False, bad={"a": 1}),
    Case(pg.INTERVAL(), [-90.0, 86400.0], (PG,)),
    *each(pg, "JSON JSONB", DOCS, (PG,), found=False),
    Case(pg.TIME(timezone=True), ["08:30:00+02:00", "09:00:00+00:00"], (PG,)),
    Case(pg.TIMESTAMP(timezone=True), MOMENTS, (PG,)),
    *each(pg, "JSONPATH MONEY OID REGCLASS REGCONFIG TSQUERY TSVECTOR", None, (PG,)),
    *each(pg, "INT4RANGE INT8RANGE NUMRANGE DATERANGE TSRANGE TSTZRANGE", None, (PG,)),
    *each(pg, "INT4MULTIRANGE INT8MULTIRANGE NUMMULTIRANGE", None, (PG,)),
    *each(pg, "DATEMULTIRANGE TSMULTIRANGE TSTZMULTIRANGE", None, (PG,)),
]
MYSQL = [
    *each(mysql, "TINYINT SMALLINT MEDIUMINT INTEGER BIGINT", WHOLE, (MY,)),
    Case(mysql.BIGINT(unsigned=True), [0, str(2**64 - 1)], (MY,), bad=2**64),
    Case(mysql.BIT(9), [1, 511], (MY,)),
    Case(mysql.YEAR(), [1901, 2155], (MY,)),
    Case(mysql.FLOAT(), HALVES, (MY,)),
    *each(mysql, "DOUBLE REAL DECIMAL NUMERIC", PRICES, (MY,), args=(6, 2)),
    *each(mysql, "CHAR NCHAR NVARCHAR VARCHAR", ["ab", "cd"], (MY,), args=(2,)),
    *each(mysql, "TINYTEXT TEXT MEDIUMTEXT LONGTEXT", WORDS, (MY,)),
    *each(mysql, "TINYBLOB MEDIUMBLOB LONGBLOB", BYTES, (MY,)),
    *each(mysql, "DATETIME TIMESTAMP", MOMENTS, (MY,)),
    Case(
        mysql.TIMESTAMP(fsp=6), [MOMENTS[0], "2037-03-01T08:00:00.999999+00:00"], (MY,)
    ),
    Case(mysql.TIME(), TIMES, (MY,)),
    Case(mysql.ENUM("red", "blue"), ["red", "blue"], (MY,)),
    Case(mysql.SET("b", "a", "c"), [["a", "b"], ["c"]], (MY,), bad=["x"]),
    Case(mysql.JSON(), DOCS, (MY,), found=False),
    *each(mysql, "INET4", ["192.0.2.1", "192.0.2.2"], (MY,), bad="::1"),
    *each(mysql, "INET6", ["2001:db8::1", "2001:db8::2"], (MY,), bad="x"),
]
UTILS = [
    *each(utils, "ArrowType EnrichedDateTimeType", MOMENTS, bad="x"),
    Case(utils.EnrichedDateType(), DAYS),
    Case(utils.ChoiceType([("a", "Admin"), ("u", "User")]), ["a", "u"], bad="Admin"),
    Case(utils.ChoiceType([(0, "No"), (1, "Yes")], impl=sa.Integer()), [0, 1], bad=2),
    Case(utils.ChoiceType(Level, impl=sa.Integer()), [1, 2], bad=3),
    Case(utils.ColorType(), ["#123456", "#f00"], bad="x"),
    Case(utils.CountryType(), ["DE", "FI"], bad="ZY"),
    Case(utils.CurrencyType(), ["EUR", "USD"], bad="ZZY"),
    Case(utils.EmailType(), ["a@example.com", "b@example.com"]),
    Case(utils.IPAddressType(), ADDRESSES, bad="x"),
    Case(utils.JSONType(), DOCS, found=False),
    Case(utils.LocaleType(), ["de", "en_US"], bad="zz_ZZ"),
    Case(utils.PhoneNumberType(), ["+14155550123", "+358401234567"], bad="x"),
    Case(utils.ScalarListType(), [[], ["a", "b"]], bad=["a,b"]),
    Case(utils.ScalarListType(int), [[0], [1, 2]], bad=["x"]),
    Case(DATEUTIL_ZONE, ["Asia/Tokyo", "UTC"] if NAMES_ZONES else None, fix="zoneinfo"),
    Case(utils.TimezoneType("zoneinfo"), ["Asia/Tokyo", "UTC"], bad="Mars/Base"),
    Case(utils.URLType(), ["https://example.com/a?b=1", "https://example.org"]),
    Case(utils.UUIDType(), IDS, bad="x"),
    Case(utils.UUIDType(binary=False, native=False), IDS),
    Case(utils.WeekDaysType(), ["0000011", "1010000"], NOT_MY, bad="2222222"),
    Case(utils.WeekDaysType(), None, (MY,)),
    Case(BINARY_ENCRYPTED, WORDS),
    Case(encrypted(sa.Unicode), WORDS),
    Case(encrypted(sa.Unicode, engine=FernetEngine), WORDS, found=False),
    Case(encrypted(sa.Integer, engine=AesGcmEngine), WHOLE, found=False),
    Case(encrypted(sa.Boolean), [False, True]),
    Case(encrypted(sa.Date), DAYS),
    Case(encrypted(sa.Numeric(6, 2)), PRICES),
    Case(encrypted(utils.CountryType), ["DE", "FI"], bad="ZY"),
    Case(utils.PasswordType(schemes=["pbkdf2_sha256"]), None, ()),  # Tested apart.
    *each(utils, "IntRangeType Int8RangeType NumericRangeType"),
    *each(utils, "DateRangeType DateTimeRangeType"),
    *each(utils, "LtreeType TSVectorType", None, (PG,)),
]
OWN = [
    Case(decorated(sa.Text, json.dumps, json.loads), DOCS, found=False),
    Case(
        decorated(sa.Text, ",".join, lambda v: v.split(",")),
        [["a"], ["a", "b"]],
        found=False,
        bad=[None],
    ),
    Case(
        decorated(sa.Text, ",".join, lambda v: set(v.split(","))),
        [["a"], ["b", "c"]],
        found=False,
    ),
    Case(
        decorated(sa.Integer, lambda v: int(v * 100), lambda v: Decimal(v).scaleb(-2)),
        PRICES,
    ),
    Case(decorated(sa.String(32), lambda v: v.hex, uuid.UUID), IDS, bad="x"),
    Case(decorated(sa.String(9), str, Decimal), PRICES, bad="x"),
    Case(decorated(sa.String(1), lambda v: "NY"[v], "Y".__eq__), [False, True]),
    Case(decorated(sa.String(45), str, ipaddress.ip_address), ADDRESSES, bad="x"),
    Case(decorated(sa.Integer, lambda v: v.value, Level), [1, 2], bad=3),
    Case(
        decorated(sa.String(4), lambda v: v.name, Level.__getitem__, of=Level), [1, 2]
    ),
    Case(
        decorated(
            sa.BigInteger,
            lambda v: int(v.timestamp()),
            lambda v: dt.datetime.fromtimestamp(v, dt.timezone.utc),
        ),
        MOMENTS,
    ),
    Case(
        decorated(
            sa.LargeBinary,
            lambda v: zlib.compress(v.encode()),
            lambda v: zlib.decompress(v).decode(),
        ),
        WORDS,
    ),
    Case(
        decorated(sa.JSON, dataclasses.asdict, lambda v: Point(**v), of=Point),
        [{"x": 1, "y": 2}, {"x": 3, "y": 4}],
        found=False,
        bad={"x": 1},
    ),
    Case(
        decorated(
            sa.JSON,
            lambda v: v.model_dump(mode="json"),
            Options.model_validate,
            of=Options,
        ),
        [{"since": day} for day in DAYS],
        found=False,
        bad={"since": "x"},
    ),
    Case(decorated(sa.Text, str, pathlib.PurePath)),
    Case(
        decorated(
            sa.Text, lambda v: v.as_posix(), pathlib.PurePath, mcp_field=PathField()
        ),
        ["a/b", "c"],
        bad=1,
    ),
]
CASES = [*SQLALCHEMY, *SQLITE, *POSTGRESQL, *MYSQL, *UTILS, *OWN]
#: Base classes and the types of expressions, which no column has.
ABSTRACT = {
    *("AbstractMultiRange", "AbstractRange", "AbstractSingleRange", "MatchType"),
    *("NamedType", "TupleType", "TypeDecorator", "TypeEngine", "UserDefinedType"),
    "Variant",
    "CompositeType",  # It exists only with psycopg2, which the tests don't use.
}
