"""Runs long tools as tasks. Imported only by an app that declares one.

The server knows only ``endpoint.tasks``, the ``TaskService`` in ``methods``, which
stores a task and queues it. ``run`` takes it through the pipeline, and ``rows`` has
every change of its status.
"""
