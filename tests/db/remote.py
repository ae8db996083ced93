"""The wire client, for a server in another process."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.support.wire import MODERN, Wire, headers_for, message, messages_in, validate


class Remote(Wire):
    def __init__(self, port, token):
        self.port = port
        self.headers = {"Authorization": f"Bearer {token}"}

    def send(self, method, params=None):
        sent = message(method, params)
        headers = (
            headers_for(sent) | self.headers | {"Content-Type": "application/json"}
        )

        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", "/mcp", json.dumps(sent), headers)
            response = connection.getresponse()
            kind, text = response.headers["Content-Type"], response.read().decode()

        return validate(messages_in(kind, text)[-1], method, MODERN)
