"""Who the caller is, and what they may do.

- ``callers``: identifies a caller by a token, the app's login or a given principal.
- ``tenants``: the tenant that a URL names. ``callers`` decides who may act in it.
- ``jwt``: verifies an OAuth issuer's tokens. Imported only by an app that has one.
- ``rules``: applies rules and scopes, and watches a running rule for mistakes.
- ``rule_lint``: reads a rule's source for the mistakes that running it can't show.
"""
