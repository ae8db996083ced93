"""Shows a tool's view in a browser, as an MCP Apps host does."""

from .official import run_node


def bundle_host():
    """Return the host's script, with the official AppBridge in it."""
    return run_node("rolldown", "tests/clients/app_host.js", "--format", "iife")


class Host:
    def __init__(self, page, script):
        self.page = page
        self.wire = None
        #: The name and arguments of each call that the view has made.
        self.calls = []
        #: Uncaught errors, CSP violations and network requests.
        self.problems = []
        page.on("pageerror", self.problems.append)
        page.on("request", self.problems.append)
        page.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        page.expose_function("callTool", self._call_tool)
        page.add_script_tag(content=script)

    def reset(self, wire):
        """Remove every view, and connect to another app."""
        self.page.evaluate("document.body.replaceChildren()")
        self.page.set_viewport_size({"width": 720, "height": 900})
        self.wire = wire
        self.calls.clear()
        self.problems.clear()

    def mount(self, name, *, can_call=True, **context):
        """Load the tool's view, and return its frame after the handshake."""
        uri = self.wire.tools()[name]["_meta"]["ui"]["resourceUri"]
        [view] = self.wire.result("resources/read", {"uri": uri})["contents"]
        options = {
            "html": view["text"],
            "capabilities": {"serverTools": {}} if can_call else {},
            "hostContext": context,
        }
        self.page.evaluate("options => mount(options)", options)
        return self.page.frames[-1]

    def show(self, name, arguments=None, *, result=None, **options):
        """Call a tool, and return its view once that has the result."""
        view = self.mount(name, **options)
        self.send("sendToolInput", {"arguments": arguments or {}})
        self.send("sendToolResult", result or self.wire.call(name, arguments))
        view.wait_for_selector("main[aria-busy=false]")
        return view

    def send(self, method, params):
        """Call a method of the bridge."""
        return self.page.evaluate(
            "([m, params]) => bridge[m](params)", [method, params]
        )

    def _call_tool(self, params):
        self.calls.append((params["name"], params["arguments"]))
        return self.wire.send("tools/call", params)
