"""``flask mcp stdio``."""

from __future__ import annotations

import os
import sys

import click
from flask.cli import load_dotenv

from ..transports.descriptors import claim_stdin, claim_stdout
from ..transports.stdio import StdioServer
from .callers import (
    AuthorityFlags,
    authority_options,
    explained,
    load_state,
    script_info,
)


@click.command()
@click.option(
    "--chdir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Start in this directory, with its .env and .flaskenv.",
)
@authority_options
def stdio(flags: AuthorityFlags, chdir: str | None) -> None:
    """Serve MCP on standard input and output."""
    with claim_stdout() as output, claim_stdin() as source, explained():
        # Clients start a server wherever they like, and most can't be told otherwise.
        if chdir is not None:
            os.chdir(chdir)
            sys.path.insert(0, chdir)
            load_dotenv()
            # Flask looked for this variable before these files were read.
            info = script_info()
            info.app_import_path = info.app_import_path or os.getenv("FLASK_APP")

        StdioServer(flags.connect(load_state()), output).serve(source)
