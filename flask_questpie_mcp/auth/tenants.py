"""The tenant in a URL, for an app whose ``MCP_PUBLIC_URL`` has ``<tenant>``.

An endpoint's settings hold the template, and ``Settings.at`` fills it in. Nothing is
kept for a tenant, so their number costs nothing.

A URL only says which tenant is meant. ``Callers`` decides who may act in it. What is
answered before that, such as discovery, is made from the URL alone, so it is the same
whether or not the tenant exists.
"""

from __future__ import annotations

from typing import Any

from flask import Blueprint, current_app, has_request_context, request

from ..config import TENANT, Settings

#: Stands in the URL of a request that the extension makes with no tenant in mind.
SAMPLE_TENANT = "no-tenant"
#: The environ key that marks such a request. No header can set it.
NO_TENANT_KEY = "questpie_mcp.no_tenant"


def url_tenant(settings: Settings) -> str | None:
    """Return the tenant that the current request's URL names, if any."""
    if not (settings.has_tenant and has_request_context()):
        return None

    if NO_TENANT_KEY in request.environ:
        return None

    if TENANT not in settings.url_path:
        return settings.tenant_in_host(request.host)

    rule = request.url_rule.rule if request.url_rule else ""
    index = tenant_segment(settings, rule)
    return None if index is None else request.path.split("/")[index]


def tenant_segment(settings: Settings, rule: str) -> int | None:
    """Return which segment of a rule is a variable in the place of ``<tenant>``."""
    before, found, _ = settings.url_path.partition(TENANT)

    if rule.startswith("/.well-known/"):
        before, found, _ = rule.partition(TENANT)

    return before.count("/") if found and rule.startswith(f"{before}<") else None


def here(settings: Settings) -> Settings:
    """Return the settings with the URLs of the current request's tenant."""
    return settings.at(url_tenant(settings))


def hide_tenant_variable(blueprint: Blueprint, settings: Settings) -> None:
    """Keep ``<tenant>`` from a blueprint's views, and fill it in for ``url_for``."""
    if not settings.has_tenant:
        return

    @blueprint.url_value_preprocessor
    def remove(endpoint: str | None, values: dict[str, Any] | None) -> None:
        (values or {}).pop("tenant", None)

    @blueprint.url_defaults
    def add(endpoint: str, values: dict[str, Any]) -> None:
        if current_app.url_map.is_endpoint_expecting(endpoint, "tenant"):
            values.setdefault("tenant", url_tenant(settings))
