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
- ``write``, ``write_many`` and ``batch``: writes of one row, of several, and in steps.
- ``write_values``, ``write_locks`` and ``write_references``: a write's data, its locks
  and its foreign keys. ``write_set`` decides which writes share a flush.
- ``records``, ``statements``, ``dialects`` and ``errors``: what all of those rest on.
"""
