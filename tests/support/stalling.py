"""A client that sends a request and then reads as little as it can."""

import json
import socket

from .wire import MODERN, headers_for, message


def send_unread(port, token, method, params, version=MODERN):
    """Send a request, and return a socket whose buffers a large reply overfills."""
    sent = message(method, params, version=version)
    body = json.dumps(sent).encode()
    headers = headers_for(sent, version) | {
        "Host": "127.0.0.1",
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/json",
        "Content-Length": len(body),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = socket.socket()
    connection.settimeout(30)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    # With loopback's large segments, the server's buffer alone would hold megabytes.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)

    try:
        connection.connect(("127.0.0.1", port))
        connection.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + body)
    except OSError:
        connection.close()
        raise

    return connection


def peek(connection):
    """Wait for the reply to begin, and return its start without consuming it."""
    return connection.recv(2048, socket.MSG_PEEK)
