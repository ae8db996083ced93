"""The package spells out its wire constants, which must be those of ``mcp_types``."""

from typing import get_args

import mcp_types
from mcp_types import methods, version

from flask_questpie_mcp.protocol import errors, messages, revisions


def test_error_codes():
    ours = {name: v for name, v in vars(errors).items() if type(v) is int}
    del ours["LEGACY_RESOURCE_NOT_FOUND"]
    assert ours == {name: getattr(mcp_types, name) for name in ours}


def test_revisions():
    assert revisions.ALL_VERSIONS == version.KNOWN_PROTOCOL_VERSIONS
    assert revisions.MODERN_VERSIONS == version.MODERN_PROTOCOL_VERSIONS
    assert revisions.DEFAULT_VERSION == mcp_types.DEFAULT_NEGOTIATED_VERSION


def test_methods():
    assert revisions.CLIENT_METHODS >= methods.SPEC_CLIENT_METHODS
    assert revisions.CACHEABLE_METHODS == methods.CACHEABLE_METHODS
    assert revisions.HANDLER_METHODS.keys() == methods.INPUT_REQUIRED_METHODS


def test_keys():
    assert revisions.VERSION_KEY == mcp_types.PROTOCOL_VERSION_META_KEY
    assert revisions.CAPABILITIES_KEY == mcp_types.CLIENT_CAPABILITIES_META_KEY
    assert revisions.LOG_LEVEL_KEY == mcp_types.LOG_LEVEL_META_KEY
    assert revisions.SERVER_INFO_KEY == mcp_types.SERVER_INFO_META_KEY
    assert messages.LOG_LEVELS == get_args(mcp_types.LoggingLevel)
