"""``flask mcp config``, which prints the settings that connect a client to the app."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import sysconfig
from argparse import ArgumentParser
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from ..config import is_loopback
from ..server.endpoint import Endpoint
from .support import (
    CallerOptions,
    caller_options,
    echo_err,
    endpoint_url,
    format_json,
    load_endpoint,
    result_writer,
    script_info,
)


@dataclass(frozen=True)
class Format:
    """How one client's settings are written."""

    place: str
    #: The key under which servers are listed.
    key: str = "mcpServers"
    #: The transports for which a server has a ``type``.
    typed: tuple[str, ...] = ("stdio", "http")
    #: The placeholder for the token, or ``None`` if the file can't hold a URL.
    token: str | None = None
    #: Names of the client's built-in servers. It skips any other server with one.
    reserved: tuple[str, ...] = ()
    #: Whether the client passes a server's ``PYTHONPATH`` on.
    has_python_path: bool = True


_CLAUDE_RESERVED = ("workspace", "claude-in-chrome", "computer-use")

FORMATS = {
    "claude-desktop": Format(
        "claude_desktop_config.json (Settings > Developer > Edit Config)",
        typed=(),
        reserved=_CLAUDE_RESERVED,
    ),
    "claude-code": Format(
        ".mcp.json in your project", token="${MCP_TOKEN}", reserved=_CLAUDE_RESERVED
    ),
    "cursor": Format(
        ".cursor/mcp.json in your project or your home directory",
        typed=("stdio",),
        token="${env:MCP_TOKEN}",
    ),
    "vscode": Format(
        ".vscode/mcp.json in your project", key="servers", token="${input:mcp-token}"
    ),
    "codex": Format("~/.codex/config.toml", key="mcp_servers", typed=(), token=""),
    "gemini": Format(
        ".gemini/settings.json in your project or your home directory",
        token="${MCP_TOKEN}",
        has_python_path=False,
    ),
    "opencode": Format(
        "opencode.json in your project", key="mcp", typed=(), token="{env:MCP_TOKEN}"
    ),
}
_TOKEN_PROMPT = {
    "type": "promptString",
    "id": "mcp-token",
    "description": "Bearer token for the MCP server",
    "password": True,
}

#: Names that many projects share, so that their servers would replace each other.
_GENERIC = re.compile(
    r"(\.?(__main__|api|app|application|asgi|backend|flask_?app|index|main|manage|run"
    r"|server|src|web|webapp|wsgi))+",
    re.I,
)


@click.command()
@click.argument("client", type=click.Choice(list(FORMATS), case_sensitive=False))
@click.option("--http", is_flag=True, help="Connect to MCP_PUBLIC_URL, not stdio.")
@click.option("--url", callback=endpoint_url, help="Connect to this URL.")
@caller_options
def config(caller: CallerOptions, client: str, http: bool, url: str | None) -> None:
    """Print a client's settings for this server.

    For stdio, specify the caller too. No token or secret is printed.

    The server is listed under MCP_NAME, or else the app's name, or the folder's if that
    is generic. A name that Claude's clients reserve gets the suffix -app. Over HTTP,
    --anonymous leaves out the header for a token.
    """
    format = FORMATS[client]

    with result_writer() as write:
        endpoint = load_endpoint()

        if not (http or url):
            try:
                caller.connect(endpoint)
            except click.UsageError as error:
                hint = "That is for stdio. To connect by URL, pass --http."
                raise click.UsageError(f"{error.message} {hint}") from None

            transport, server = "stdio", _stdio_server(caller, format)
        else:
            transport, server = "http", _http_server(endpoint, url, caller, format)

            if format.token is None:
                write(server["url"])
                echo_err("Add this URL as a custom connector, under Connectors.")
                return

        if transport in format.typed:
            server = {"type": transport} | server

        name = _server_name(endpoint, format)
        entry = _for_opencode(server) if client == "opencode" else server
        settings: dict[str, Any] = {format.key: {name: entry}}

        if "headers" in server and client == "vscode":
            settings["inputs"] = [_TOKEN_PROMPT]
        elif "headers" in server:
            echo_err("Set MCP_TOKEN to your token where the client starts.")

        if client == "codex":
            write(_for_codex(f"{format.key}.{name}", server))
        else:
            write(format_json(settings))

        echo_err(f"Merge this into {format.place}.")


def _for_codex(table: str, server: dict[str, Any]) -> str:
    """Return a TOML table. Its strings and lists are written as JSON's are."""
    values = {k: v for k, v in server.items() if k not in ("env", "headers")}
    values |= {f"env.{name}": value for name, value in server.get("env", {}).items()}

    if "headers" in server:
        values["bearer_token_env_var"] = "MCP_TOKEN"

    lines = [f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items()]
    return "\n".join([f"[{table}]", *lines])


def _for_opencode(server: dict[str, Any]) -> dict[str, Any]:
    if "url" in server:
        return {"type": "remote"} | server

    command = [server["command"], *server["args"]]
    return {"type": "local", "command": command, "environment": server["env"]}


def _server_name(endpoint: Endpoint, format: Format) -> str:
    name = endpoint.settings.name

    if not endpoint.app.config.get("MCP_NAME"):
        names = [name, *reversed(Path.cwd().parts[1:])]
        name = next((each for each in names if not _GENERIC.fullmatch(each)), name)

    name = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-") or "app"
    return f"{name}-app" if name.lower() in format.reserved else name


def _stdio_server(caller: CallerOptions, format: Format) -> dict[str, Any]:
    command, *args = _flask_command()
    # The .env files where the client happens to start are another project's.
    env = {"FLASK_SKIP_DOTENV": "1"}

    paths = [path for path in os.getenv("PYTHONPATH", "").split(os.pathsep) if path]

    if args[0] == "-m" and args[1] != "flask":
        paths.insert(0, os.curdir)

    paths = [os.path.abspath(path) for path in paths]

    if paths and format.has_python_path:
        env["PYTHONPATH"] = os.pathsep.join(paths)
    elif paths:
        command, *args = _with_import_paths([command, *args], paths)

    echo_err("If the app needs variables from your shell, add them here or to .env.")
    args += ["mcp", "stdio", "--chdir", os.getcwd(), *caller.arguments()]
    return {"command": command, "args": args, "env": env}


def _with_import_paths(command: list[str], paths: list[str]) -> list[str]:
    """Return a command that sets its own import paths, and then runs ``command``."""
    match command:
        case [sys.executable, "-m", module, *args]:
            run = f"run_module({module!r}, None, '__main__', True)"
        case [sys.executable, script, *args]:
            run = f"run_path({script!r}, None, '__main__')"
            paths = [os.path.dirname(script), *paths]
        case _:
            run, args = "run_module('flask', None, '__main__', True)", command[1:]

    # The empty path is the directory where the client happens to start.
    setting = f"sys.path[:] = {paths!r} + [p for p in sys.path if p]"
    code = f"import sys; {setting}; import runpy; runpy.{run}"
    return [sys.executable, "-c", code, *args]


def _flask_command() -> list[str]:
    """Return a command that loads the same app from any directory."""
    info = script_info()

    if info.create_app is not None:  # The app has a script of its own.
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        program = ["-m", spec.name] if spec else [os.path.abspath(sys.argv[0])]
        return [sys.executable, *program]

    # Prefer the script: 'python -m' also imports from the working directory.
    script = shutil.which("flask", path=sysconfig.get_path("scripts"))
    command = [script] if script else [sys.executable, "-m", "flask"]
    target = info.app_import_path or ("wsgi" if "wsgi" in sys.modules else "app")
    command += ["--app", os.path.join(os.getcwd(), target)]

    # Flask loads this file, and keeps no record of it.
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-e", "--env-file")

    if env_file := parser.parse_known_args()[0].env_file:
        command += ["--env-file", os.path.abspath(env_file)]

    return command


def _http_server(
    endpoint: Endpoint, url: str | None, caller: CallerOptions, format: Format
) -> dict[str, Any]:
    settings, loaders = endpoint.settings, endpoint.declared.loaders

    if settings.has_tenant and not url:
        if not caller.tenant:
            raise click.UsageError("Each tenant has its own URL. Pass --tenant.")

        settings, caller = settings.at(caller.tenant), replace(caller, tenant=None)

    if set(caller.arguments()) - {"--anonymous"}:
        raise click.UsageError(
            "Over HTTP the token identifies the caller. Remove the caller options."
        )

    if not (url or settings.http):
        raise click.ClickException("MCP_HTTP is False. Turn it on, or use stdio.")

    if not (url := url or settings.public_url):
        url = f"http://127.0.0.1:5000{settings.url_path}"
        echo_err("MCP_PUBLIC_URL is not set, so this is the address of 'flask run'.")

    needs_token = loaders.token and not (settings.issuer or caller.anonymous)
    needs_nothing = settings.issuer or settings.allow_anonymous

    if format.token is None:
        if is_loopback(urlsplit(url).hostname):
            raise click.ClickException(
                f"Claude Desktop connects from the cloud, so it can't reach {url}."
                " Give it a public URL, or use stdio."
            )

        if not needs_nothing:
            raise click.ClickException(
                "Claude Desktop signs in by OAuth. Set MCP_SIGN_IN or MCP_OAUTH_ISSUER,"
                " or use stdio."
            )
    elif needs_token:
        return {"url": url, "headers": {"Authorization": f"Bearer {format.token}"}}
    elif not needs_nothing:
        echo_err(
            "These settings will get 401, as they have no credentials. Add an"
            " '@mcp.token_loader', or set MCP_SIGN_IN or MCP_OAUTH_ISSUER, and run this"
            " again."
        )

    if settings.sign_in:
        from ..signin.pages import public_url

        echo_err(
            "The client will open a browser for you to log in. Users can find these"
            f" steps at {public_url(settings, 'connections')}."
        )

    return {"url": url}
