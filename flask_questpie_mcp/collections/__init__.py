"""SQLAlchemy models as collections and globals, with tools to read and write them.

Once, for the catalog:

- ``declare``: checks a declaration's arguments.
- ``entities`` and ``fields``: resolve it against its model.
- ``kinds``, ``types`` and ``custom_types``: how each column's values are handled.
- ``released``: what config makes of it.
- ``tools``, ``definitions`` and ``describe``: the tools, and what clients see of them.

For each call:

- ``access`` and ``rule_results``: the rows and fields that the caller can use.
- ``calls`` and ``api``: the operations, for the tools and for ``ctx.collections``.
- ``filters``, ``where`` and ``filter_sql``: parse a filter, and compile it.
- ``read``, ``paging``, ``relations`` and ``aggregate``: the reads.
- ``write``, ``write_set``, ``write_values``, ``write_many`` and ``batch``: the writes.
- ``records``, ``statements``, ``dialects`` and ``errors``: what all of those rest on.
"""
