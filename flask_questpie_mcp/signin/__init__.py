"""The app as its own OAuth authorization server, under ``MCP_SIGN_IN``.

- ``routes``: lists the URLs, and has the views that clients call.
- ``consent``: the page where a user allows a client.
- ``permissions``: what the pages offer a user to grant, in plain words.
- ``oauth``: the protocol. Only it imports Authlib, and not until a client signs in.
- ``tokens``: issues tokens, and finds the caller behind one.
- ``connections``: lists and revokes grants, and ends them with their user.
- ``connections_page``: where a user sees and changes them, and what they did.
- ``clients``: registration, metadata documents and redirect URIs.
- ``pages``: what the pages share. Their templates are in the top-level ``pages``.
"""
