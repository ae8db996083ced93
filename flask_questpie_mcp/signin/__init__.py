"""Sign-in: the app as its own OAuth authorization server, under ``MCP_SIGN_IN``.

``routes`` lists the URLs. ``consent`` and ``connections_page`` serve people, and
``endpoints`` serves clients. Only ``authorization_server`` imports Authlib, and it is
not imported until a client signs in.
"""
