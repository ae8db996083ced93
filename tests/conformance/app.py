"""The server that the official suite expects, built from the public API alone."""

import os
import tempfile

from flask import Flask

from flask_questpie_mcp import QuestpieMCP

from . import content, questions, tasks, tools


def create_app():
    # It has no database, so its workers share their tasks through a file here.
    instance = os.path.join(tempfile.gettempdir(), f"mcp-conformance-{os.getuid()}")
    app = Flask(__name__, instance_path=os.environ.get("INSTANCE_PATH", instance))
    app.config.update(
        SECRET_KEY="conformance",
        MCP_NAME="conformance",
        MCP_ALLOW_ANONYMOUS=True,
        # The scenarios are all one anonymous caller, and leave tasks unfinished.
        MCP_MAX_TASKS_PER_PRINCIPAL=1000,
        MCP_MAX_TASK_WORKERS=32,
        MCP_STORAGE_URI=os.environ.get("MCP_STORAGE_URI", "memory://"),
    )
    mcp = QuestpieMCP(app)

    for part in (tools, content, questions, tasks):
        part.declare(mcp)

    return app
