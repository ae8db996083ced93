"""``resources/list``, ``resources/templates/list`` and ``resources/read``."""

from __future__ import annotations

from collections.abc import Iterator

from ..catalog import Catalog
from ..context import Context
from ..features.operation import Operation
from ..features.resources import Resource
from ..settings import Settings
from .listing import Guarded, open_operation
from .pipeline import Denied, Pipeline, is_not_found
from .refusals import step_up, unknown_resource
from .replies import Reply
from .turn import Turn


class ResourceMethods:
    def __init__(
        self, catalog: Catalog, pipeline: Pipeline, settings: Settings
    ) -> None:
        self._resources = catalog.resources
        self._pipeline = pipeline
        self._settings = settings
        self._fixed = self._listing("resources/list", "resources", False)
        self._templates = self._listing(
            "resources/templates/list", "resourceTemplates", True
        )

    def list(self, turn: Turn) -> Reply:
        return turn.reply(self._pipeline.run(self._fixed, None, turn))

    def list_templates(self, turn: Turn) -> Reply:
        return turn.reply(self._pipeline.run(self._templates, None, turn))

    def read(self, turn: Turn) -> Reply:
        uri = turn.message.text("uri")
        challenge = None

        # One that is hidden gives way to the next, as if it were not there.
        for resource in self._matching(uri):
            try:
                result = self._pipeline.run(resource.operation, {"uri": uri}, turn)
            except Denied as e:
                challenge = challenge or step_up(e.scopes, turn, self._settings)
            except Exception as e:
                if not is_not_found(e):
                    raise

                break
            else:
                return turn.reply(result)

        raise challenge or unknown_resource(uri, turn)

    def may_read(self, uri: str, ctx: Context) -> bool:
        return any(r.operation.access.allows(ctx) for r in self._matching(uri))

    def _matching(self, uri: str) -> Iterator[Resource]:
        return (each for each in self._resources if each.match(uri) is not None)

    def _listing(self, method: str, key: str, templates: bool) -> Operation:
        guarded = Guarded(r for r in self._resources if r.is_template == templates)
        return open_operation(
            method, lambda _, ctx: {key: [r.definition for r in guarded.visible(ctx)]}
        )
