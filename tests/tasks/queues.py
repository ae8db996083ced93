"""The manual's Celery and RQ recipes, as a worker imports them."""

import os

from celery import Celery
from redis import Redis
from rq import Queue

from .app import die, site_from_environment

#: The site of this process, once it is a worker.
site = site_from_environment() if "SITE_URL" in os.environ else None


def run_mcp_task(task_id):
    if task_id.startswith("kill:"):  # The message is taken, and the task not claimed.
        die()

    with site.app.app_context():
        site.mcp.run_task(task_id)


def celery_task(broker_url):
    celery = Celery("site", broker=broker_url, set_as_current=False)
    celery.conf.task_publish_retry = False
    celery.conf.broker_transport_options = {"max_retries": 0}
    return celery.task(run_mcp_task, shared=False, lazy=False)


def rq_queue(broker_url):
    return Queue("mcp", connection=Redis.from_url(broker_url))


if site is not None:
    site.notes()  # The processes that the worker forks inherit this connection.
    celery = celery_task(os.environ["BROKER_URL"]).app
