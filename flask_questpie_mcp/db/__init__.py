"""A call's use of the app's database.

- ``session``: finds the app's session, and closes it after a call.
- ``transaction``: the guard that follows a call's SQL, and decides what may commit.
- ``interrupts``: stops a running statement when the call stops.
- ``app_session``: makes a collection's writes look to the app like its own.
- ``errors``: the codes and messages that callers get for database errors.
- ``tables``: the extension's own ``mcp_*`` tables.
- ``drivers``: what drivers need on gevent, and after a fork.
"""
