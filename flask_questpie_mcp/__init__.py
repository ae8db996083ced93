"""Make a Flask app a Model Context Protocol server."""

from .auth.callers import current_principal
from .auth.rules import authenticated
from .cancellation import Signal
from .context import Answer, Context, Principal
from .errors import ConfigurationError, ToolError, public_error_code
from .extension import QuestpieMCP
from .schema.raw import JSONSchema
from .server.diagnostics import Diagnostic
from .transports.workload.authorization import Grant, Workload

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
