"""Make a Flask app a Model Context Protocol server."""

# The public names are imported on first use. Every 'flask' command imports this package
# through its entry point, whether or not the app uses the extension.

import importlib as _importlib
import typing as _t

if _t.TYPE_CHECKING:
    from .auth.callers import current_principal
    from .auth.rules import authenticated
    from .concurrency import Signal
    from .context import Answer, Context, Principal
    from .errors import ConfigurationError, ToolError, public_error_code
    from .extension import QuestpieMCP
    from .schema.jsonschema import JSONSchema
    from .server.observability import Diagnostic
    from .workloads import Grant, Workload

__all__ = [
    "Answer",
    "ConfigurationError",
    "Context",
    "Diagnostic",
    "Grant",
    "JSONSchema",
    "Principal",
    "QuestpieMCP",
    "Signal",
    "ToolError",
    "Workload",
    "authenticated",
    "current_principal",
    "public_error_code",
]

_MODULES = {
    "Answer": ".context",
    "ConfigurationError": ".errors",
    "Context": ".context",
    "Diagnostic": ".server.observability",
    "Grant": ".workloads",
    "JSONSchema": ".schema.jsonschema",
    "Principal": ".context",
    "QuestpieMCP": ".extension",
    "Signal": ".concurrency",
    "ToolError": ".errors",
    "Workload": ".workloads",
    "authenticated": ".auth.rules",
    "current_principal": ".auth.callers",
    "public_error_code": ".errors",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not _t.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "testing":  # The one public submodule.
            return _importlib.import_module(".testing", __name__)

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

        module = _importlib.import_module(_MODULES[name], __name__)
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
