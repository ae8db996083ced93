"""Serve one message from one client, on any transport.

Follow a call through the first five:

- ``call``: the ``Call``, and the ``Client`` that it is for.
- ``supervisor``: runs it in a worker, and replies by its deadline.
- ``flask_request``: takes it through the app as one request.
- ``methods``: finds the MCP method, and its operation.
- ``pipeline``: runs the operation, from the access check to the commit.
- ``endpoint``: all that is kept for one app, and its limits.
- ``listings``: the operations behind the list methods.
- ``sessions``, ``elicitation``, ``subscriptions`` and ``streams``: what spans messages.
- ``saved_requests``: a request, kept for work that outlasts it.
- ``observability``: diagnostics, spans and audit records.
"""
