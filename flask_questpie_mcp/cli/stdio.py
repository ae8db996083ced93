"""``flask mcp stdio``."""

from __future__ import annotations

import os
import sys

import click
from flask.cli import load_dotenv

from ..transports.standard_streams import claim_stdin, claim_stdout
from ..transports.stdio import StdioServer
from ._options import CallerOptions, caller_options, load_endpoint, script_info
from ._output import report_config_errors


@click.command()
@click.option(
    "--chdir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="Start in this directory, with its .env and .flaskenv.",
)
@caller_options
def stdio(caller: CallerOptions, chdir: str | None) -> None:
    """Serve MCP on standard input and output."""
    with claim_stdout() as output, claim_stdin() as source, report_config_errors():
        # Most clients have no setting for the server's working directory.
        if chdir is not None:
            os.chdir(chdir)
            sys.path.insert(0, chdir)
            load_dotenv()
            # Flask looked for this variable before these files were read.
            info = script_info()
            info.app_import_path = info.app_import_path or os.getenv("FLASK_APP")

        StdioServer(caller.connect(load_endpoint()), output).serve(source)
