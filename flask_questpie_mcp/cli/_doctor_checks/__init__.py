"""The checks of ``flask mcp doctor``, in the order in which a client connects."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator

from .._findings import Finding
from .clients import check_clients
from .endpoint import check_connection, check_origins, with_path_hint
from .oauth import check_challenge, check_issuer, check_metadata, check_token
from .target import NoResponse, Target


def run_checks(
    url: str, token: str | None, origin: str | None, timeout: float
) -> list[Finding]:
    async def collect() -> list[Finding]:
        return [each async for each in _steps(Target(url, token, timeout), origin)]

    # The client logs what the server sent, and a server may echo the token.
    disabled = logging.root.manager.disable
    logging.disable()

    try:
        return asyncio.run(collect())
    finally:
        logging.disable(disabled)


async def _steps(target: Target, origin: str | None) -> AsyncIterator[Finding]:
    try:
        first = await target.initialize()
        yield (reached := with_path_hint(target, check_connection(target, first)))

        if reached.level == "error":
            return

        yield with_path_hint(target, check_challenge(first))
        found, document = await check_metadata(target, first)

        if found is not None:
            yield found

        if document is not None:
            async for finding in check_issuer(target, document):
                yield finding

        async for finding in check_origins(target, origin):
            yield finding

        if target.token is not None:
            response = await target.initialize(with_token=True)
            yield (checked := check_token(target, response, document))

            if checked.level == "error":
                return
        elif first.status == 401:
            message = "The server requires a token, so no client was tried."
            yield Finding("warning", "token", message, "Run this again with --token.")
            return

        async for finding in check_clients(target):
            yield finding
    except NoResponse as error:
        fix = "Check the address and its certificate, and that the server is running."
        yield Finding("error", "connect", str(error), fix)
