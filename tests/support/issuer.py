"""An OAuth issuer on loopback: its metadata, its keys, and tokens made to order."""

import contextlib
import functools
import json
import threading
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from flask import Flask, abort, request
from werkzeug.serving import make_server

RESOURCE = "https://app.example/mcp"
RFC_8414 = "/.well-known/oauth-authorization-server"
OPENID = "/.well-known/openid-configuration"

_jws = jwt.PyJWS()

for _name in {"Ed25519", "Ed448"}.difference(_jws.get_algorithms()):
    _jws.register_algorithm(_name, jwt.algorithms.OKPAlgorithm())


@functools.cache
def private_key(name, algorithm="RS256"):
    if algorithm in ("EdDSA", "Ed25519"):
        return ed25519.Ed25519PrivateKey.generate()

    if algorithm == "Ed448":
        return ed448.Ed448PrivateKey.generate()

    if algorithm.startswith("ES"):
        curve = {"ES256": ec.SECP256R1, "ES384": ec.SECP384R1}[algorithm]
        return ec.generate_private_key(curve())

    return rsa.generate_private_key(65537, 2048)


def public_jwk(name, algorithm="RS256"):
    key = private_key(name, algorithm).public_key()
    jwk = _jws.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True)
    return jwk | {"kid": name, "alg": algorithm, "use": "sig"}


@contextlib.contextmanager
def serve_in_thread(app):
    """Serve a WSGI app from this process, and give its origin."""
    server = make_server("127.0.0.1", 0, app, threaded=True)
    server.block_on_close = False
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()

    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


class Issuer:
    """Every attribute may be changed while it serves."""

    def __init__(self):
        self.app = Flask("issuer")
        self.app.before_request(self._answer)
        self.origin = self.url = None
        self.keys = [public_jwk("first")]
        self.metadata_path = RFC_8414
        self.metadata = {}
        #: A function that answers in the issuer's place.
        self.fault = None
        #: The path of each request so far.
        self.requests = []

    def token(self, key="first", algorithm="RS256", headers=None, **claims):
        """A good token, but for what is given. A claim of ``None`` is left out."""
        usual = {"iss": self.url, "aud": RESOURCE, "sub": "ann", "scope": "notes"}
        claims = usual | {"exp": int(time.time()) + 3600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return _jws.encode(
            json.dumps(claims).encode(),
            private_key(key, algorithm),
            algorithm,
            {"kid": key} if headers is None else headers,
        )

    def _answer(self):
        self.requests.append(request.path)

        if self.fault is not None:
            return self.fault()

        if request.path == "/keys":
            return {"keys": self.keys}

        if request.path == self.metadata_path:
            usual = {"issuer": self.url, "jwks_uri": f"{self.origin}/keys"}
            return usual | self.metadata

        return None if request.url_rule else abort(404)


@contextlib.contextmanager
def running(issuer):
    with serve_in_thread(issuer.app) as origin:
        issuer.origin = issuer.url = origin
        yield issuer
