"""A link is a saved ``tools/call``, which whoever has its URL can run again.

The tool's handler runs in both cases. In an ordinary call it checks its arguments and
returns :func:`make_link`. In a :class:`LinkCall` it moves the bytes. So the hooks,
rules, scopes and limits of a transfer are the tool's own. What must stay true:

- The URL's secret is stored only as a digest, and the saved request can't be opened
  without it.
- Nothing of the request that uses a link, such as its cookies, reaches the app.
- A transfer may take several runs, each a whole Flask request with its own deadline.
  The caller is found again for each, with the scopes and claims that they have then.
  No connection is held between them, while the client reads or sends.
"""

from __future__ import annotations

import secrets
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import sqlalchemy as sa
from werkzeug.datastructures import Headers

from ..auth.tenants import SAMPLE_TENANT
from ..concurrency import native_lock
from ..context import Context, Identity, call_of
from ..db.tables import VERSION, as_datetime, audit, digest, links, now
from ..errors import ToolError, failure
from ..protocol.messages import Reply
from ..server import observability
from ..server.call import Call, Denied
from ..server.endpoint import Endpoint
from ..server.pipeline import check_rate_limit, claim_share, run_operation
from ..server.saved_requests import SavedClient, SavedRequest, tool_call

_LIFETIME_MS = 600_000
_MAX_LINKS = 1_000
_IN_MEMORY_BYTES = 1 << 20


def make_link(ctx: Context, **data: Any) -> dict[str, Any]:
    """Save the current call, and return its ``url`` and ``expiresAt``.

    :param data: JSON for the handler, when it runs again.
    """
    call = call_of(ctx)
    endpoint = call.endpoint

    # Its authorization is made by callbacks, which can't be saved.
    if call.transport == "workload":
        raise failure("access_denied")

    data |= {
        "name": call.message.params["name"],
        "correlation_id": call.correlation_id,
        # The handler runs only once a person has agreed.
        "is_confirmed": call.tool is not None and call.tool.operation.confirm,
    }
    secret, expires_at = secrets.token_urlsafe(32), now() + _LIFETIME_MS
    request = SavedRequest.of(call, data).seal(endpoint.app, secret)
    limit_key = endpoint.tables.key(call.bucket)
    own = (links.c.limit_key == limit_key) & (links.c.expires_at > now())
    is_audited = needs_record(call) and "upload" not in data

    with endpoint.tables.begin_apart(links, audit) as connection:
        count = connection.execute(sa.select(sa.func.count()).where(own)).scalar_one()

        if count >= _MAX_LINKS:
            raise ToolError(
                f"You have {_MAX_LINKS} links, which is the limit. Try again in ten"
                " minutes.",
                "busy",
            )

        row = {"expires_at": expires_at, "limit_key": limit_key, "request": request}
        endpoint.tables.insert(connection, links, id=digest(secret), **row)

        if is_audited:
            observability.record_now(call, connection, "ok")

    # A caller with no tenant needs a URL too. Any tenant's serves their link.
    tenant = ctx.tenant or call.url_tenant or SAMPLE_TENANT
    base = str(endpoint.settings.at(tenant).public_url).rstrip("/")
    expires = as_datetime(expires_at).isoformat(timespec="seconds")
    return {"url": f"{base}/files/{secret}", "expiresAt": expires}


def needs_record(call: Call) -> bool:
    """Whether to audit it here. The pipeline audits only a tool that may write."""
    is_read = call.tool is not None and call.tool.operation.read_only
    return call.endpoint.settings.audit and is_read


def open_link(endpoint: Endpoint, secret: str) -> SavedRequest | None:
    """Return a link's request, unless it is unknown or old. Needs an app context."""
    statement = sa.select(links.c.request).where(
        links.c.id == digest(secret),
        links.c.app_key == endpoint.tables.app_key,
        links.c.version <= VERSION,
        links.c.expires_at > now(),
    )

    with endpoint.tables.begin_apart(links) as connection:
        sealed = connection.scalar(statement)

    return SavedRequest.open(endpoint.app, secret, sealed) if sealed else None


class LinkClient(SavedClient):
    #: The only notification is that a download has more to send.
    can_stream = True

    def _as_saved(self, found: Identity) -> Identity:
        return replace(super()._as_saved(found), principal=found.principal)


class LinkCall(Call):
    """One use of a link."""

    client: LinkClient
    #: Where an export has got to.
    place: Any = None
    #: The size that an upload states, or 0. ``None`` if only its page is asked for.
    announced_bytes: int | None = None
    #: The file that was sent, with its name and type, once it has all arrived.
    received: tuple[IO[bytes], str, str] | None = None

    def __init__(self, client: LinkClient) -> None:
        self.data = data = client.saved.data
        message = tool_call(data["name"], data)
        super().__init__(client, message, _call_tool, data["correlation_id"])
        self.principal = client.saved.principal
        self.spool = Spool()

    def send(self, headers: Headers, data: bytes | bytearray) -> None:
        """Add to the download, and have the server's thread pass that on."""
        if self.spool.write(headers, data):
            self._notify(b".")


def _call_tool(call: Call) -> Reply:
    assert isinstance(call, LinkCall)

    if call.tool is None or not call.endpoint.flags.read().offers(call.tool.name):
        raise Denied

    operation = replace(call.tool.operation, confirm=False)

    # Nobody can be asked here, so a link from before the tool had 'confirm' ends.
    if call.tool.operation.confirm and not call.data["is_confirmed"]:
        raise Denied

    call.client.admit(call, operation.access)
    check_rate_limit(call)
    claim_share(call)
    return call.reply(run_operation(call, operation, call.data["arguments"]))


class Spool:
    """The bytes of a download that are made but not sent. A writer never waits."""

    def __init__(self) -> None:
        #: Those of the first write.
        self.headers: Headers | None = None
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)
        self._lock = native_lock()
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def write(self, headers: Headers, data: bytes | bytearray) -> bool:
        """Return whether the reader may be waiting. It may leave one byte unread."""
        with self._lock:
            was_read = len(self) <= 1

            if self.headers is None:
                self.headers = headers

            if not len(self):
                self._start = self._end = 0

            self._file.seek(self._end)
            self._end += self._file.write(data)
            return was_read

    def read(self, size: int) -> bytes:
        with self._lock:
            self._file.seek(self._start)
            data = self._file.read(max(0, min(size, len(self))))
            self._start += len(data)
            return data

    def close(self) -> None:
        self._file.close()
