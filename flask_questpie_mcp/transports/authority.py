"""A caller whom the process itself vouches for: on stdio, in a command, in a test."""

from __future__ import annotations

from dataclasses import dataclass

from ..context import Identity, Principal
from ..server.state import State
from ..server.turn import Turn

#: The WSGI environ key under which the test client states its principal. No header
#: becomes such a key, and nothing from the network is an ``Authority``.
AUTHORITY_KEY = "questpie_mcp.authority"


@dataclass(frozen=True)
class Authority:
    """A principal; or with none, an anonymous caller or trusted maintenance."""

    principal: Principal | None = None
    system: bool = False

    def identify(self, state: State, turn: Turn | None = None) -> Identity:
        callers = state.runtime.callers

        if self.principal is None:
            return callers.nobody(system=self.system)

        return callers.from_principal(self.principal)
