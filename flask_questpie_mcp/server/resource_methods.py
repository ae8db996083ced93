"""``resources/read``."""

from __future__ import annotations

from collections.abc import Iterator

from ..features.resources import Resource
from ..protocol.replies import Reply
from .call import Call
from .failures import Denied, error_code, scope_challenge, unknown_resource
from .pipeline import run_operation


def read_resource(call: Call) -> Reply:
    uri, settings = call.message.text("uri"), call.endpoint.settings
    challenge = None

    # A hidden resource is skipped, as if it were not there.
    for resource in matching_resources(call, uri):
        try:
            return call.reply(run_operation(call, resource.operation, {"uri": uri}))
        except Denied as denied:
            challenge = challenge or scope_challenge(denied, call.context, settings)
        except Exception as error:
            if error_code(error) != "not_found":
                raise

            break

    raise challenge or unknown_resource(uri, call.message)


def matching_resources(call: Call, uri: str) -> Iterator[Resource]:
    resources = call.endpoint.catalog.resources
    return (each for each in resources if each.match(uri) is not None)
