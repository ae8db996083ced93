"""Check that the URL reaches the endpoint, and which origins it allows."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace
from urllib.parse import urlsplit

import httpx2

from ...config_readers import origin_of
from .._findings import Finding
from .._requests import SKIP_HOOK_FIX
from .target import Response, Target

#: Only ever sent in a header.
_FOREIGN_ORIGIN = "https://doctor.invalid"

_WRONG_URL_FIX = (
    "Use the endpoint's full URL, which ends in MCP_URL_PATH ('/mcp'). Check that"
    " QuestpieMCP(app) comes above any app.run(), that MCP_HTTP is not False, and that"
    " the proxy forwards the path."
)
_FIXES = {
    400: "Check that the proxy forwards Host, and that TRUSTED_HOSTS has it.",
    403: "Let the path through the proxy, the firewall and the app's request hooks.",
    429: "Try again later, or raise the rate limit.",
}


def check_connection(target: Target, response: Response) -> Finding:
    if (found := check_redirect(target, response)) is not None:
        return found

    if response.status == 401 or is_mcp_response(response):
        return Finding("ok", "connect", f"{target.quote(target.url)} responds.")

    fix = _FIXES.get(response.status, _WRONG_URL_FIX)

    if response.status >= 500:
        fix = "Read the logs of the app and of the proxy in front of it."

    return Finding(
        "error", "connect", f"The URL {describe_response(target, response)}", fix
    )


def with_path_hint(target: Target, finding: Finding) -> Finding:
    """Suggest adding the path when a URL without one fails."""
    parts = urlsplit(target.url)

    if finding.level != "error" or parts.path.strip("/"):
        return finding

    full_url = target.quote(f"{parts.scheme}://{parts.netloc}/mcp")
    fix = f"The URL has no path. Add the endpoint's, as in {full_url}."
    return replace(finding, fix=f"{fix} Otherwise: {finding.fix}")


def is_mcp_response(response: Response) -> bool:
    streams = response.headers.get("Content-Type", "").startswith("text/event-stream")
    return response.status == 200 and (streams or "result" in response.json)


def describe_response(target: Target, response: Response) -> str:
    match response.json:
        case {"error": {"message": message}}:
            return f"returns {response.status}: {target.quote(message)}"

    kind = response.headers.get("Content-Type", "no content type").partition(";")[0]
    return f"returns {response.status} with {target.quote(kind)}, which is not MCP."


def check_redirect(target: Target, response: Response) -> Finding | None:
    if not 300 <= response.status < 400 or "Location" not in response.headers:
        return None

    own = httpx2.URL(target.url)

    try:
        other = own.join(response.headers["Location"])
    except httpx2.InvalidURL:
        return None

    # Omit the query, which may contain private state.
    shown = target.quote(other.copy_with(userinfo=b"", query=None, fragment=None))
    fix = (
        f"If that is a login page, a request hook sends clients there. {SKIP_HOOK_FIX}"
    )

    if other == own:
        fix = "Make the proxy forward the scheme and host, as with ProxyFix."
    elif other.path.rstrip("/").endswith(own.path.rstrip("/") or "/"):
        fix = f"Give clients {shown}, and set MCP_PUBLIC_URL to it."

    message = (
        f"The URL redirects ({response.status}) to {shown}. Clients stop there, or lose"
        " their token on the way."
    )
    return Finding("error", "redirect", message, fix)


async def check_origins(target: Target, wanted: str | None) -> AsyncIterator[Finding]:
    own = str(httpx2.URL(target.url).copy_with(path="", query=None, fragment=None))

    if (await target.initialize({"Origin": _FOREIGN_ORIGIN})).status != 403:
        yield Finding(
            "error",
            "origin",
            "A request from an unknown web page is not refused with 403.",
            "Make the proxy forward the Origin header unchanged.",
        )
    elif (await target.initialize({"Origin": own})).status == 403:
        yield Finding(
            "warning",
            "origin",
            f"The server refuses its own origin, {own}, which some clients send.",
            f"Set MCP_PUBLIC_URL to {target.quote(target.url)}.",
        )
    else:
        yield Finding("ok", "origin", "Unknown web pages are refused.")

    if wanted is not None:
        yield await _check_preflight(target, origin_of(wanted))


async def _check_preflight(target: Target, origin: str) -> Finding:
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
    }
    response = await target.fetch("OPTIONS", target.url, headers)
    allowed = response.headers.get("Access-Control-Allow-Origin") in (origin, "*")

    if response.status < 300 and (allowed or target.is_own(origin)):
        return Finding("ok", "origin", f"A page at {origin} may call.")

    return Finding(
        "error",
        "origin",
        f"A browser would not let a page at {origin} call.",
        f"Add {origin!r} to MCP_ALLOWED_ORIGINS, and let OPTIONS through the proxy.",
    )
