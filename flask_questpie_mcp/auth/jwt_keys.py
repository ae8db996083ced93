"""The issuer's public keys: cached, and fetched again at a bounded rate.

PyJWT reads the keys, but its ``PyJWKClient`` is not used: it drops good keys when they
are old and the issuer is down, and then asks again for every request.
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
ALGORITHMS = (*_RSA, "ES256", "ES256K", "ES384", "ES512", "EdDSA")

#: A key that the issuer withdraws is trusted this long at most, unless it is down.
FRESH_SECONDS = 300

#: A process fetches once in this time, and may save up a few fetches for a rotation.
FETCH_SECONDS = 5
FETCH_BURST = 3

_MIN_RSA_BITS = 2048


@dataclass(frozen=True)
class _Key:
    id: str | None
    algorithms: tuple[str, ...]
    public: Any


class _Fetch:
    """The fetch that a process has under way, which all its callers share."""

    def __init__(self) -> None:
        self.lock = native_lock()
        self.waiting: list[Event] = []
        self.given_up_at = -inf


class KeyRing:
    def __init__(self, issuer: str, url: str | None) -> None:
        self._issuer = issuer
        self._stated_url = self._url = url
        self._keys: list[_Key] = []
        self._stale_at = -inf
        self._next_fetch_at = -inf
        self._failing = False
        self._fetch = PerProcess(_Fetch)

    def find(self, id: object, algorithm: str) -> list[Any]:
        """The keys that may have signed a token; ``busy`` if there's no telling."""
        found = self._match(id, algorithm)

        if found and monotonic() < self._stale_at:
            return found

        # While the issuer is down, those whom the cache can serve don't wait for it.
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
            start = now >= fetch.given_up_at

            if start:
                if now < self._next_fetch_at:
                    return True

                saved = now - (FETCH_BURST - 1) * FETCH_SECONDS
                self._next_fetch_at = max(self._next_fetch_at, saved) + FETCH_SECONDS
                # Discovery and the keys take four requests at most.
                fetch.given_up_at = now + 4 * TIMEOUT_SECONDS

            if wait:
                fetch.waiting.append(wakeup)

        if start:
            spawn(lambda: self._load(fetch))

        if wait:
            wakeup.wait(TIMEOUT_SECONDS + 1)

        return fetch.given_up_at == -inf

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
            self._url, self._failing = self._stated_url, True
        finally:
            with fetch.lock:
                waiting, fetch.waiting = fetch.waiting, []
                fetch.given_up_at = -inf

            for wakeup in waiting:
                wakeup.set()


def _read_key(data: Any) -> _Key | None:
    """One member of a key set, unless it is unfit to check signatures."""
    # With its private part published, a key proves nothing.
    if not isinstance(data, dict) or data.get("use", "sig") != "sig" or "d" in data:
        return None

    try:
        key = jwt.PyJWK(data)
    except (jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
        return None

    if key.algorithm_name not in _RSA:
        algorithms: tuple[str, ...] = (key.algorithm_name,)
    elif key.key.key_size < _MIN_RSA_BITS:
        return None
    else:
        algorithms = (key.algorithm_name,) if data.get("alg") else _RSA

    return (
        _Key(key.key_id, algorithms, key.key) if algorithms[0] in ALGORITHMS else None
    )
