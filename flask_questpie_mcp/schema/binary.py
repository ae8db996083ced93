"""Carry ``bytes`` as base64, inside pydantic's types too.

pydantic takes and gives them as UTF-8 text, unless the class that holds them says
otherwise. A class that does, and a field with a serializer of its own such as
``Base64Bytes``, is left as it is.
"""

from __future__ import annotations

import re
from base64 import b64decode, b64encode
from functools import lru_cache
from typing import Any

from ..compat import replace_core_schema
from ..errors import ConfigurationError

#: Marks, in its metadata, the schema of bytes that are carried as base64.
BASE64 = "questpie_mcp_base64"
#: The keys of a core schema that hold the app's values, rather than schemas.
_VALUES = ("default", "metadata", "expected", "members", "custom_error_context")


def decode_base64(encoded: str) -> bytes:
    """Accept line breaks, no padding, the URL-safe alphabet and a ``data:`` URL."""
    digits = re.sub(r"\Adata:[^,]*;base64,|\s", "", encoded).rstrip("=")

    try:
        return b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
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
    return core_schema.json_or_python_schema(
        core_schema.no_info_before_validator_function(_decode, marked),
        marked,
        ref=ref,
        serialization=core_schema.plain_serializer_function_ser_schema(
            lambda value: b64encode(value).decode(), when_used="json-unless-none"
        ),
    )


def _decode(value: Any) -> Any:
    return decode_base64(value) if isinstance(value, str) else value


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
