"""Run a function in a process of its own, without the cost of a new interpreter.

The process is forked from a server that has imported the slow libraries and nothing
else of the tests, so it sees none of their models, listeners or patches.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "apiflask",  # Every 'flask' command imports it, through its entry point.
        "flask_migrate",
        "flask_questpie_mcp.catalog",
        "flask_questpie_mcp.extension",
        "flask_sqlalchemy",
        "mcp",
        "pytest",
    ]
)


def run_forked(directory, function, *args):
    """Call ``function`` in ``directory``. Return the exit code, stdout and stderr."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = _CONTEXT.Process(
            target=_main, args=(directory, outputs, function, args)
        )
        process.start()
        process.join(120)
        process.kill()
        process.join()
        return process.exitcode, *(path.read_text("utf-8") for path in outputs)


def _main(directory, outputs, function, args):
    gc.freeze()  # Or the collector would visit, and so copy, all that was imported.

    for descriptor, path in enumerate(outputs, 1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)

    os.chdir(directory)
    sys.path.insert(0, os.getcwd())
    # A test may rewrite a module within a second, which a cached copy would hide.
    sys.dont_write_bytecode = True
    function(*args)
