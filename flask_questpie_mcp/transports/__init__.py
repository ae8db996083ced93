"""The ways that messages arrive. Each turns its input into a ``Message`` and a client.

- ``http``: Streamable HTTP, as WSGI middleware.
- ``streaming``: writes its event streams and large replies.
- ``stdio``: one message on each line of a pair of streams.
- ``inprocess``: the clients of stdio, the commands and workloads.
"""
