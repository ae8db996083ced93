"""Bob at his browser. As a program, it opens the URL that a host gives it."""

import contextlib
import os
import sys
from urllib.parse import urljoin

import httpx2
from selectolax.lexbor import LexborHTMLParser


@contextlib.contextmanager
def browser():
    with httpx2.Client(follow_redirects=True, trust_env=False, timeout=120) as client:
        yield client


def decide(url, decision, password, name="bob"):
    """Open one of our pages, log in, press a button, and give the last response."""
    with browser() as client:
        login = client.get(url).raise_for_status()
        shown = client.post(login.url, data={"name": name, "password": password})
        form = LexborHTMLParser(shown.raise_for_status().text).css_first("form")
        data = {"decision": [decision]}

        for field in form.css("input[type=hidden], input[checked]"):
            data.setdefault(field.attrs["name"], []).append(field.attrs["value"])

        action = urljoin(str(shown.url), form.attrs.get("action", ""))
        return client.post(action, data=data).raise_for_status()


if __name__ == "__main__":
    decide(sys.argv[1], "allow", os.environ["BLOG_PASSWORD"])
