"""Signs state that travels through the client, so that any worker can trust it."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import msgspec
from itsdangerous import BadData, URLSafeTimedSerializer

from ..errors import ConfigurationError
from ..settings import Settings


class Signer:
    """Signs for one app. ``keys`` has the current key last, and may be empty."""

    def __init__(self, keys: Sequence[str | bytes], settings: Settings) -> None:
        self._keys = keys
        self._app = (settings.name, settings.public_url)

    @property
    def ready(self) -> bool:
        return bool(self._keys)

    def sign(self, value: Any, purpose: str, bound_to: Any) -> str:
        """Sign a value. ``bound_to`` is not included, but must match in ``read``."""
        if not self._keys:
            raise ConfigurationError(
                "Questions to the client need SECRET_KEY, to sign the answers that"
                " travel from one request to the next."
            )

        return self._serializer(purpose, bound_to).dumps(value)

    def read(self, token: object, purpose: str, bound_to: Any, seconds: int) -> Any:
        """Return the signed value, or ``None`` if it is forged, foreign or expired."""
        if not (self._keys and isinstance(token, str)):
            return None

        try:
            return self._serializer(purpose, bound_to).loads(token, max_age=seconds)
        except BadData:
            return None

    def _serializer(self, purpose: str, bound_to: Any) -> URLSafeTimedSerializer:
        binding = msgspec.json.encode([self._app, purpose, bound_to], order="sorted")
        keys: Any = self._keys
        return URLSafeTimedSerializer(
            keys, salt=binding, signer_kwargs={"digest_method": sha256}
        )
