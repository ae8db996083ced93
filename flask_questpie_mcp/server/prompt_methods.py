"""``prompts/get`` and ``completion/complete``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..context import Context
from ..features.operation import Operation
from ..protocol.replies import Reply
from ..protocol.rpc_errors import INVALID_PARAMS, RPCError
from .call import Call
from .failures import Denied, error_code, scope_challenge, unknown
from .listings import provided_prompts
from .pipeline import run_function, run_operation

if TYPE_CHECKING:
    from ..catalog import Catalog


def get_prompt(call: Call) -> Reply:
    name, arguments = call.message.text("name"), call.message.params.get("arguments")
    declared = call.endpoint.catalog.prompts.get(name)
    challenge = None

    for operation in _candidates(call.endpoint.catalog, name):
        try:
            return call.reply(run_operation(call, operation, arguments))
        except Denied as denied:
            # A provider that wasn't called may not have the name at all.
            if declared and operation is declared.operation:
                challenge = scope_challenge(
                    denied, call.context, call.endpoint.settings
                )
        except Exception as error:
            if error_code(error) != "not_found":
                raise

    raise challenge or unknown("prompt")


def _candidates(catalog: Catalog, name: str) -> Iterator[Operation]:
    if name in catalog.prompts:
        yield catalog.prompts[name].operation

    if "\0" not in name:
        yield from (provider.operation(name) for provider in catalog.providers)


def complete(call: Call) -> Reply:
    match call.message.params:
        case {
            "ref": {"type": "ref/prompt" as kind, "name": str(target)}
            | {"type": "ref/resource" as kind, "uri": str(target)},
            "argument": {"name": str(name), "value": str(value)},
        }:
            argument = {"name": name, "value": value, "arguments": _filled_in(call)}
        case _:
            raise RPCError(
                INVALID_PARAMS,
                "'ref' must name a prompt or a resource, and 'argument' must have"
                " a 'name' and a 'value'.",
            )

    catalog, is_prompt = call.endpoint.catalog, kind == "ref/prompt"
    owners = catalog.prompts if is_prompt else {r.uri: r for r in catalog.resources}

    try:
        if (owner := owners.get(target)) is not None:
            return call.reply(run_operation(call, owner.completion, argument))
    except Denied:
        pass

    def is_provided(ctx: Context) -> bool:
        return any(each["name"] == target for each in provided_prompts(catalog, ctx))

    if not (is_prompt and run_function(call, is_provided, {"name": target})):
        raise unknown("prompt" if is_prompt else "resource")

    # A provider's prompts exist, but have no completions.
    return call.reply({"completion": {"values": [], "total": 0, "hasMore": False}})


def _filled_in(call: Call) -> dict[str, str]:
    """Return the arguments that the user has already given."""
    context = call.message.params.get("context") or {}
    given = context.get("arguments") or {} if isinstance(context, dict) else None

    if not (isinstance(given, dict) and all(type(v) is str for v in given.values())):
        raise RPCError(INVALID_PARAMS, "'context.arguments' must map names to strings.")

    return given
