"""Write the pages' translation template: ``python -m tests.signin.messages``."""

from io import BytesIO
from pathlib import Path

from babel.messages import Catalog
from babel.messages.extract import extract_from_file
from babel.messages.pofile import write_po

import flask_questpie_mcp

PACKAGE = Path(flask_questpie_mcp.__file__).parent
TEMPLATE = PACKAGE / "pages" / "mcp.pot"

_KEYWORDS = {"_": None, "ngettext": (1, 2), "mcp_": None, "mcp_n": (1, 2)}
_HEADER = b"""\
# The text of flask-questpie-mcp's pages. Keep each placeholder and HTML tag.
msgid ""
msgstr "Content-Type: text/plain; charset=utf-8\\n"

"""


def extract():
    catalog, output = Catalog(), BytesIO()
    sources = [
        *(
            ("python", p)
            for p in PACKAGE.rglob("*.py")
            if b"pages import" in p.read_bytes()
        ),
        *(("jinja2", p) for p in PACKAGE.rglob("*.html") if b"mcp_" in p.read_bytes()),
    ]

    for method, path in sources:
        for _, message, *_ in extract_from_file(method, path, _KEYWORDS):
            catalog.add(message)

    write_po(output, catalog, width=0, omit_header=True, sort_output=True)
    return _HEADER + output.getvalue().rstrip() + b"\n"


if __name__ == "__main__":
    TEMPLATE.write_bytes(extract())
