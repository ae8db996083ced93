"""What the server and sign-in's pages call. Only an app with sign-in has the page."""

from __future__ import annotations

from typing import Any

from ..server.call import Call
from ..server.endpoint import Endpoint
from . import gate
from .rows import Approval


class Approvals:
    """Kept in ``endpoint.declared.approvals``."""

    require = staticmethod(gate.require)

    def page(self, endpoint: Endpoint, id: str) -> Any:
        from .page import approval_page

        return approval_page(endpoint, id)

    def may_still_approve(self, call: Call, approval: Approval) -> bool:
        from .page import may_still_approve

        return may_still_approve(call, approval)

    def waiting(self, endpoint: Endpoint) -> list[Any]:
        from .page import waiting

        return waiting(endpoint)
