"""Questions to a modern client, which repeats its request with the answers.

Earlier answers travel through the client as ``requestState``, signed for one caller
and one request.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..features.budgets import check_input
from ..protocol.replies import InputRequired, Reply
from ..protocol.revisions import HANDLER_METHODS
from ..protocol.rpc_errors import INVALID_PARAMS, RPCError
from .call import Call

_PURPOSE = "request-state.v1"
_MAX_AGE_SECONDS = 600


def input_required_reply(call: Call, needed: InputRequired) -> Reply:
    state = call.client.signer.sign(needed.answers, _PURPOSE, _subject(call))
    reply = call.reply(
        {
            "resultType": "input_required",
            "inputRequests": needed.requests,
            "requestState": state,
        }
    )
    reply.outcome = "input_required"
    return reply


def read_answers(call: Call) -> Mapping[str, Any]:
    """Return the request's new answers together with the signed, earlier ones."""
    params, signer = call.message.params, call.client.signer
    new, state = params.get("inputResponses"), params.get("requestState")
    earlier = {}

    if not isinstance(new, dict | None):
        raise RPCError(INVALID_PARAMS, "'inputResponses' must be an object.")

    if state is not None:
        earlier = signer.read(state, _PURPOSE, _subject(call), _MAX_AGE_SECONDS)

    if earlier is None:
        raise RPCError(
            INVALID_PARAMS,
            "'requestState' is not valid for this call, or has expired. Start again"
            " without it.",
        )

    answers = (new or {}) | earlier
    check_input(answers, call.endpoint.settings)
    return answers


def _subject(call: Call) -> list[Any]:
    params, owner = call.message.params, call.client.owner(call.context)
    target = params.get(HANDLER_METHODS.get(call.method, "name"))
    return [owner, call.method, target, params.get("arguments") or {}]
