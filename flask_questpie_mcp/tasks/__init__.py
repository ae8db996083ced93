"""Run long tools in the background. Imported only by an app that declares one.

- ``methods``: the ``TaskService``, which is all that the server knows of tasks.
- ``queue``: stores a task and queues it, and finds, answers and cancels it.
- ``worker``: claims a task, and takes it through the pipeline.
- ``rows``: every change of a task's status, and the lease of its run.
- ``status`` and ``elicitation``: what its client is told, and asked.
"""
