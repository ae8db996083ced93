"""Call a tool through an installed copy of the package, away from the checkout."""

import asyncio
import sys
from importlib.resources import files
from pathlib import Path

from mcp import Client, StdioServerParameters

package = Path(str(files("flask_questpie_mcp")))
assert package.is_relative_to(sys.prefix), f"Imported from {package}."

for name in (
    *("py.typed", "handlers/view.html", "files/upload.html"),
    *("pages/sign-in.css", "pages/templates/mcp/consent.html"),
):
    assert (package / name).exists(), name


async def main():
    server = StdioServerParameters(
        command=str(Path(sys.executable).with_name("flask")),
        args=["--app", "hello", "mcp", "stdio", "--anonymous"],
    )

    async with Client(server) as client:
        result = await client.call_tool("add", {"a": 2, "b": 3})

    assert result.structured_content == {"sum": 5}, result
    print(f"2 + 3 = {result.structured_content['sum']}, by {package}")


asyncio.run(main())
