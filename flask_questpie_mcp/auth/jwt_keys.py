"""The issuer's public keys: cached, and refreshed at a limited rate.

PyJWT parses the keys, but its ``PyJWKClient`` is not used: it drops expired keys while
the issuer is down, and then fetches on every request.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

import jwt

from ..concurrency import Event, PerProcess, native_lock
from ..errors import ToolError, logger
from ..workers import spawn
from .jwt_issuer import TIMEOUT_SECONDS, IssuerError, discover_keys_url, fetch_keys

_RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
#: RFC 9864 names each EdDSA algorithm after its curve. PyJWT knows only "EdDSA".
EDWARDS_CURVES = ("Ed25519", "Ed448")
ALGORITHMS = (*_RSA, "ES256", "ES256K", "ES384", "ES512", "EdDSA", *EDWARDS_CURVES)

#: How long a withdrawn key may still be trusted, unless the issuer is down.
FRESH_SECONDS = 300

#: A process fetches once per interval, with a small burst allowed for key rotation.
FETCH_SECONDS = 5
FETCH_BURST = 3

_MIN_RSA_BITS = 2048


@dataclass(frozen=True)
class _Key:
    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class _Fetch:
    """The fetch in progress, shared by all of a process's requests."""

    def __init__(self) -> None:
        self.lock = native_lock()
        self.waiting: list[Event] = []
        self.deadline = -inf


class KeyRing:
    def __init__(self, issuer: str, url: str | None) -> None:
        self._issuer = issuer
        self._configured_url = self._url = url
        self._keys: list[_Key] = []
        self._stale_at = -inf
        self._next_fetch_at = -inf
        self._failing = False
        self._fetch = PerProcess(_Fetch)

    def find(self, id: object, algorithm: str) -> list[Any]:
        """Return the keys that may have signed a token, or raise ``busy``."""
        found = self._match(id, algorithm)

        if found and monotonic() < self._stale_at:
            return found

        # While the issuer is down, a request that the cache can serve doesn't wait.
        answered = self._refresh(wait=not (found and self._failing))
        found = self._match(id, algorithm)

        if not found and (self._failing or not answered):
            raise ToolError("Tokens can't be checked now. Try again shortly.", "busy")

        return found

    def _match(self, id: object, algorithm: str) -> list[Any]:
        return [
            key.public
            for key in self._keys
            if algorithm in key.algorithms and (id is None or id == key.id)
        ]

    def _refresh(self, *, wait: bool) -> bool:
        """Join or start a fetch, if the rate allows. False if it is unfinished."""
        fetch, wakeup, now = self._fetch.get(), Event(), monotonic()

        with fetch.lock:
            start = now >= fetch.deadline

            if start:
                if now < self._next_fetch_at:
                    return True

                saved = now - (FETCH_BURST - 1) * FETCH_SECONDS
                self._next_fetch_at = max(self._next_fetch_at, saved) + FETCH_SECONDS
                # Discovery and the keys take four requests at most.
                fetch.deadline = now + 4 * TIMEOUT_SECONDS

            if wait:
                fetch.waiting.append(wakeup)

        if start:
            spawn(lambda: self._load(fetch))

        if wait:
            wakeup.wait(TIMEOUT_SECONDS + 1)

        return fetch.deadline == -inf

    def _load(self, fetch: _Fetch) -> None:
        try:
            self._url = self._url or discover_keys_url(self._issuer)
            keys = [key for data in fetch_keys(self._url) if (key := _read_key(data))]

            if not keys:
                logger.error("The issuer has no public key that can check a signature.")

            self._keys, self._stale_at = keys, monotonic() + FRESH_SECONDS
            self._failing = False
        except IssuerError as error:
            logger.error("Can't get the keys of %s: %s", self._issuer, error)
            # The keys may have moved.
            self._url, self._failing = self._configured_url, True
        finally:
            with fetch.lock:
                waiting, fetch.waiting = fetch.waiting, []
                fetch.deadline = -inf

            for wakeup in waiting:
                wakeup.set()


def _read_key(data: Any) -> _Key | None:
    """Parse one JWK. Return ``None`` if it can't be used to check signatures."""
    # Anyone can sign with a key whose private part is published.
    if not isinstance(data, dict) or data.get("use", "sig") != "sig" or "d" in data:
        return None

    curve = data.get("crv")
    is_edwards = curve in EDWARDS_CURVES and data.get("alg") in (None, "EdDSA", curve)

    try:
        key = jwt.PyJWK(data, "EdDSA" if is_edwards else None)
    except (jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
        return None

    if is_edwards:
        algorithms: tuple[str, ...] = ("EdDSA", str(curve))
    elif key.algorithm_name not in _RSA:
        algorithms = (key.algorithm_name,)
    elif key.key.key_size < _MIN_RSA_BITS:
        return None
    else:
        algorithms = (key.algorithm_name,) if data.get("alg") else _RSA

    return (
        _Key(key.key_id, algorithms, key.key) if algorithms[0] in ALGORITHMS else None
    )
