"""Remove a form's prefilled values from the text that its view sends back.

Only a value quoted as it is can be found, and not one that the view has rewritten.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote, unquote_plus

from ...schema.wtforms.shown_form import ShownForm

#: A shorter value would be found in ordinary words and numbers.
_MIN_LENGTH = 3
_MASK = "[...]"
#: A value in a URL's query string, a segment of its path, or its fragment.
_URL_PART = re.compile(r"(?<==)[^&#]+|(?:^|(?<=[/#]))[^/?#]+")


class Redactor:
    """:param sent: What the caller sent, as JSON.

    That is never masked, or a view that repeats its input would confirm guesses.
    """

    def __init__(self, shown: ShownForm | None, sent: Any) -> None:
        self._sent = set(_texts(sent))
        self._prefilled = {
            text
            for field in (shown.fields.values() if shown else ())
            if field.kind != "choice"
            for value in field.values
            if len(text := value.strip()) >= _MIN_LENGTH and text not in self._sent
        }

    def text(self, message: str) -> str:
        quoted = {text for text in self._prefilled if text in message}

        if not quoted:
            return message

        echoed = [s for s in self._sent if any(q in s for q in quoted) and s in message]
        options = "|".join(map(re.escape, sorted([*quoted, *echoed], key=len)[::-1]))
        return re.sub(
            rf"(?<!\w)(?:{options})(?!\w)",
            lambda found: _MASK if found[0] in quoted else found[0],
            message,
        )

    def flashes(self, flashes: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(category, self.text(text)) for category, text in flashes]

    def url(self, location: str) -> str:
        if unquote(location) in self._prefilled:
            return _MASK

        def mask(found: re.Match[str]) -> str:
            spellings = (unquote(found[0]), unquote_plus(found[0]))
            return found[0] if self._prefilled.isdisjoint(spellings) else _MASK

        return _URL_PART.sub(mask, location)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif value is not None:
        yield str(value).strip()
