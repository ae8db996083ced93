"""``prompts/list``, ``prompts/get`` and ``completion/complete``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mcp_types import INVALID_PARAMS

from ..catalog import Catalog
from ..context import Context
from ..features.operation import Operation, Result
from ..protocol.messages import RPCError
from ..settings import Settings
from .listing import Guarded, open_operation
from .pipeline import Denied, Pipeline, is_not_found
from .refusals import step_up, unknown
from .replies import Reply
from .turn import Turn


class PromptMethods:
    def __init__(
        self, catalog: Catalog, pipeline: Pipeline, settings: Settings
    ) -> None:
        self._catalog = catalog
        self._guarded = Guarded(catalog.prompts.values())
        self._templates = {resource.uri: resource for resource in catalog.resources}
        self._pipeline = pipeline
        self._settings = settings
        self._listing = open_operation("prompts/list", self._list)
        self._no_completions = open_operation("completion/complete", self._suggest_none)

    def list(self, turn: Turn) -> Reply:
        return turn.reply(self._pipeline.run(self._listing, None, turn))

    def get(self, turn: Turn) -> Reply:
        name = turn.message.text("name")
        arguments = turn.message.params.get("arguments")
        declared = self._catalog.prompts.get(name)
        challenge = None

        for operation in self._sources(name):
            try:
                return turn.reply(self._pipeline.run(operation, arguments, turn))
            except Denied as e:
                # A provider that wasn't asked may not have the name at all.
                if declared and operation is declared.operation:
                    challenge = step_up(e.scopes, turn, self._settings)
            except Exception as e:
                if not is_not_found(e):
                    raise

        raise challenge or unknown("prompt")

    def complete(self, turn: Turn) -> Reply:
        match turn.message.params:
            case {
                "ref": {"type": "ref/prompt" as kind, "name": str(target)}
                | {"type": "ref/resource" as kind, "uri": str(target)},
                "argument": {"name": str(name), "value": str(value)},
            }:
                argument = {"name": name, "value": value}
            case _:
                raise RPCError(
                    INVALID_PARAMS,
                    "'ref' must name a prompt or a resource, and 'argument' must have"
                    " a 'name' and a 'value'.",
                )

        is_prompt = kind == "ref/prompt"
        owner = (self._catalog.prompts if is_prompt else self._templates).get(target)

        try:
            if owner is not None:
                return turn.reply(self._pipeline.run(owner.completion, argument, turn))
        except Denied:
            pass

        if not is_prompt:
            raise unknown("resource")

        result = self._pipeline.run(self._no_completions, {"name": target}, turn)
        return turn.reply(result)

    def _sources(self, name: str) -> Iterator[Operation]:
        if name in self._catalog.prompts:
            yield self._catalog.prompts[name].operation

        if "\0" not in name:
            yield from (each.operation(name) for each in self._catalog.providers)

    def _list(self, arguments: object, ctx: Context) -> Result:
        named: dict[str, Mapping[str, Any]] = {}
        declared = (prompt.definition for prompt in self._guarded.visible(ctx))

        for definition in (*declared, *self._provided(ctx)):
            named.setdefault(definition["name"], definition)

        return {"prompts": [*named.values()]}

    def _provided(self, ctx: Context) -> Iterator[Mapping[str, Any]]:
        for provider in self._catalog.providers:
            if provider.access.allows(ctx):
                yield from provider.definitions(ctx)

    def _suggest_none(self, prompt: Mapping[str, str], ctx: Context) -> Result:
        """A provider's prompts exist, but have nothing to suggest."""
        if all(each["name"] != prompt["name"] for each in self._provided(ctx)):
            raise unknown("prompt")

        return {"completion": {"values": [], "total": 0, "hasMore": False}}
