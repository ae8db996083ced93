"""Convert Python values to plain JSON that survives a JavaScript host.

Start at :func:`to_json`. ``bytes`` are carried as base64, inside pydantic's types too,
which would otherwise take and give them as UTF-8 text. A class that chooses its own
encoding, and a field with a serializer of its own such as ``Base64Bytes``, is left as
it is.

A set is sorted, and a lone surrogate becomes U+FFFD. A cycle, or over 64 levels, is
``output_too_large``.
"""

from __future__ import annotations

import dataclasses
import datetime as dt
import ipaddress
import re
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from math import inf, isfinite
from typing import Any
from uuid import UUID

import msgspec
from markupsafe import Markup

from ..compat import replace_core_schema
from ..config import app_zone
from ..errors import ConfigurationError, ToolError

#: JavaScript rounds integers beyond this.
MAX_SAFE_INTEGER = 2**53
#: A decimal whose exponent is beyond this is too long to write out.
MAX_EXPONENT = 1000
MAX_DEPTH = 64


def to_json(value: Any, max_values: float = inf) -> Any:
    """Return a copy made of dicts, lists, strings, numbers, booleans and ``None``.

    :param max_values: Raise ``output_too_large`` on reaching more values than this.
    """
    scalar = _SCALARS.get(type(value))
    return scalar(value) if scalar else _Copier(max_values).convert(value, 0)


def is_pydantic_model(kind: object) -> bool:
    """Return whether this is a model's class, without importing pydantic."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return isinstance(kind, type) and base in kind.__mro__


def encode_text(value: object) -> str:
    """An ``enc_hook`` for msgspec, which does not encode subclasses of ``str``."""
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} is not JSON.")

    return _text(value)


def plain_text(text: object) -> str:
    """Return a label or a message, which may be lazy or HTML, as a plain string."""
    text = text if isinstance(text, str) else str(text)
    return _text(text.striptags() if isinstance(text, Markup) else str.__str__(text))


def too_large(excess: str) -> ToolError:
    """Return the error for a result that exceeds a budget."""
    return ToolError(
        f"The result {excess}. Ask for less: fewer rows, fewer fields, or a narrower"
        " query.",
        "output_too_large",
    )


def too_many(max_values: float) -> str:
    return f"has over {max_values} values (MCP_MAX_VALUE_NODES)"


def decode_text(value: Any) -> Any:
    """Decode a string of JSON once. Return anything else unchanged."""
    if not isinstance(value, str):
        return value

    try:
        return msgspec.json.decode(value)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return value


class _Copier:
    __slots__ = ("_count", "_max_values")

    def __init__(self, max_values: float) -> None:
        self._max_values = max_values
        self._count = 1

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)

        if kind is dict:
            return self._object(value, depth + 1)

        if kind is list:
            return self._array(value, depth + 1)

        scalar = _SCALARS.get(kind)
        return scalar(value) if scalar else self._uncommon(value, depth)

    def _enter(self, size: int, depth: int) -> None:
        self._count += size

        if self._count > self._max_values:
            raise too_large(too_many(self._max_values))

        if depth > MAX_DEPTH and size:
            raise _too_deep()

    def _object(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        self._enter(len(value), depth)
        result = {}

        # Rows are most of what passes here, so their usual cells cost no call.
        for key, item in value.items():
            if type(key) is not str or not key.isascii():
                key = _key(key)

            kind = type(item)

            if (
                (kind is str and item.isascii())
                or (kind is int and abs(item) <= MAX_SAFE_INTEGER)
                or kind is bool
                or item is None
            ):
                result[key] = item
            elif scalar := _SCALARS.get(kind):
                result[key] = scalar(item)
            else:
                result[key] = self.convert(item, depth)

        return result

    def _array(self, value: Sequence[Any], depth: int) -> list[Any]:
        self._enter(len(value), depth)
        return [self.convert(item, depth) for item in value]

    def _uncommon(self, value: Any, depth: int) -> Any:
        # Before the scalars, since an enum may also be a string or an integer.
        if isinstance(value, Enum):
            return self.convert(value.value, depth)

        for kind in type(value).__mro__:
            if kind in _SCALARS:
                return _SCALARS[kind](value)

        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value))
            return self.convert({name: getattr(value, name) for name in names}, depth)

        if isinstance(value, Mapping):
            return self._object(value, depth + 1)

        # A content block among other values is a mistake, and is not data.
        if is_pydantic_model(type(value)) and "mcp_types" not in value.__module__:
            return self.convert(dump_model(value), depth)

        # A row, of SQLAlchemy or of sqlite3, would mean little without its names.
        if isinstance(value, Sequence):
            row = getattr(value, "_mapping", value)

            if hasattr(row, "keys"):
                return self.convert(dict(row), depth)

        # Flask's encoder takes these too. Lazy translations are the usual case.
        if hasattr(value, "__html__"):
            return _text(value.__html__())

        if isinstance(value, Sequence | Set | ValuesView):
            items = self.convert(list(value), depth)
            # A set's own order differs from one process to the next.
            is_set = isinstance(value, set | frozenset)
            return sorted(items, key=_rank) if is_set else items

        raise TypeError(
            f"{type(value).__name__} is not JSON. Return a dict or a dataclass, or dump"
            " it through an output schema."
        )


def _rank(item: Any) -> tuple[int, Any]:
    return (0, item) if isinstance(item, int | float) else (1, str(item))


def _key(key: Any) -> str:
    plain = to_json(key)

    if isinstance(plain, dict | list):
        raise TypeError(f"{type(key).__name__} can't be a key in JSON.")

    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _too_deep() -> ToolError:
    return ToolError(
        f"The result is nested over {MAX_DEPTH} levels deep (MCP_MAX_OUTPUT_DEPTH), or"
        " contains itself. Ask for less.",
        "output_too_large",
    )


def _text(value: str) -> str:
    text = str.__str__(value)

    if text.isascii():
        return text

    try:
        text.encode()
    except UnicodeEncodeError:
        # UTF-16 joins the surrogates that make a pair, and replaces the others.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    return text


def _integer(value: int) -> int | str:
    return int(value) if abs(value) <= MAX_SAFE_INTEGER else str(int(value))


def _float(value: float) -> float | None:
    return float(value) if isfinite(value) else None


def _decimal(value: Decimal) -> str | None:
    if not value.is_finite():
        return None

    return format(value, "f" if abs(value.adjusted()) <= MAX_EXPONENT else "E")


def _datetime(value: dt.datetime) -> str:
    if value.utcoffset() is None:
        value = dt.datetime.combine(value, value.time(), app_zone())

    # Historic zones are off by seconds, which RFC 3339 can't write.
    if (offset := value.utcoffset()) and offset.seconds % 60:
        # The first day of year 1, a common placeholder, may have no time in UTC.
        utc = dt.timezone.utc
        value = value.astimezone(utc) if value.year > 1 else value.replace(tzinfo=utc)

    return value.isoformat()


def _base64(value: bytes) -> str:
    return b64encode(value).decode()


_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: _text,
    int: _integer,
    float: _float,
    bool: bool,
    type(None): lambda value: None,
    Decimal: _decimal,
    dt.datetime: _datetime,
    dt.date: dt.date.isoformat,
    dt.time: dt.time.isoformat,
    dt.timedelta: dt.timedelta.total_seconds,
    UUID: str,
    bytes: _base64,
    bytearray: _base64,
    memoryview: _base64,
    ipaddress.IPv4Address: str,
    ipaddress.IPv6Address: str,
    ipaddress.IPv4Network: str,
    ipaddress.IPv6Network: str,
}


#: Marks, in its metadata, the schema of bytes that are carried as base64. In a
#: validation's context, it says that Python values came as JSON.
BASE64 = "questpie_mcp_base64"
#: The keys of a core schema that hold the app's values, rather than schemas.
_VALUES = ("default", "metadata", "expected", "members", "custom_error_context")


def decode_base64(encoded: str, *, padded: bool = False) -> bytes:
    """Accept line breaks, the URL-safe alphabet and a ``data:`` URL.

    :param padded: Require the padding, without which most plain words are base64 too.
    """
    digits = re.sub(r"\Adata:[^,]*;base64,|\s", "", encoded)

    if not padded:
        digits = digits.rstrip("=")
        digits += "=" * (-len(digits) % 4)

    try:
        return b64decode(digits, b"-_", validate=True)
    except ValueError:
        raise ValueError("This is not valid base64.") from None


def use_base64(adapter: Any) -> bool:
    """Change a ``TypeAdapter`` if its type has plain bytes. Return whether it has."""
    found: list[Any] = []

    def rewrite(node: Any, own_encoding: bool) -> Any:
        if type(node) in (list, tuple):
            return type(node)(rewrite(each, own_encoding) for each in node)

        if not isinstance(node, dict):
            return node

        if not isinstance(node.get("type"), str):  # Schemas by name.
            return {key: rewrite(each, own_encoding) for key, each in node.items()}

        if "config" in node:
            own_encoding = bool(
                {"val_json_bytes", "ser_json_bytes"} & {*node["config"]}
            )

        if "serialization" in node and node.get("schema", node)["type"] == "bytes":
            return node

        if node["type"] == "bytes" and not own_encoding:
            found.append(node)
            return _base64_schema(node)

        return {
            key: each if key in _VALUES else rewrite(each, own_encoding)
            for key, each in node.items()
        }

    schema = rewrite(adapter.core_schema, False)

    if found:
        try:
            replace_core_schema(adapter, schema)
        except TypeError as error:
            raise ConfigurationError(
                "'bytes' in a model is sent as base64, which needs pydantic 2.13."
                " Upgrade it, or use 'pydantic.Base64Bytes'."
            ) from error

    return bool(found)


def _base64_schema(node: Any) -> Any:
    from pydantic_core import core_schema

    marked = node | {"metadata": {BASE64: True}}
    ref = marked.pop("ref", None)
    return core_schema.with_info_before_validator_function(
        _decode,
        marked,
        ref=ref,
        serialization=core_schema.plain_serializer_function_ser_schema(
            _base64, when_used="json-unless-none"
        ),
    )


def _decode(value: Any, info: Any) -> Any:
    is_sent = info.mode == "json" or BASE64 in (info.context or ())
    return decode_base64(value) if is_sent and isinstance(value, str) else value


def dump_model(model: Any) -> Any:
    """Return a model that no output schema describes, as JSON."""
    kind: Any = type(model)

    if (adapter := _changed_adapter(kind)) is None:
        return model.model_dump(mode="json", by_alias=True)

    return adapter.dump_python(model, mode="json", by_alias=True)


@lru_cache(maxsize=256)
def _changed_adapter(kind: Any) -> Any:
    import pydantic

    if kind.model_dump is not pydantic.BaseModel.model_dump:
        return None  # It may leave fields out.

    adapter = pydantic.TypeAdapter(kind)
    return adapter if use_base64(adapter) else None
