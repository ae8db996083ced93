"""Move files by link, past the model. Imported only by an app that has such a tool.

- ``service``: ``Files``, which is all that the rest of the package knows of this one.
- ``links``: makes a link, and runs its call again when it is used.
- ``transfers``: what a link's URL answers: a download, an upload or its page.
- ``exports``: a collection's rows as CSV or JSON Lines, a page at a time.
- ``uploads``: ``mcp_upload``, and the bytes that it keeps for file arguments.
"""
