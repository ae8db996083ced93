"""The suite's tools for the Tasks extension. It fixes their names and arguments."""

from functools import partial

from marshmallow import fields

from flask_questpie_mcp import ToolError

from .questions import NAME, report, text


def ask_name(args, ctx):
    return ctx.ask("user_name", "What is your name?", {"name": text()})


def declare(mcp):
    tool = partial(mcp.tool, access=True, scopes=False)
    duration = {"seconds": fields.Float(load_default=0), "label": fields.String()}

    @tool(input_schema={"name": text()})
    def greet(args, ctx):
        """Never a task."""
        return f"Hello, {args['name']}!"

    @tool(task=True, input_schema=duration)
    def slow_compute(args, ctx):
        """Sleep, but wake when cancelled."""
        ctx.signal.wait(args["seconds"])
        return f"Computed {args.get('label', 'it')}."

    @tool(task="required")
    def failing_job(args, ctx):
        """End with a tool error."""
        raise ToolError("The job failed.")

    @tool(task=True)
    def protocol_error_job(args, ctx):
        """Crash."""
        raise RuntimeError("The job crashed.")

    @tool(task=True, input_schema={"filename": text()})
    def confirm_delete(args, ctx):
        """Ask from inside the task."""
        form = {"confirm": fields.Boolean(required=True)}
        return report(ctx.ask("confirm", f"Delete {args['filename']}?", form))

    @tool(task=True)
    def multi_input(args, ctx):
        """Have two questions open at once."""
        answers = ctx.request_input({"first": NAME, "second": NAME})
        return f"Answered: {', '.join(answers)}"

    @tool(task="required", before_task=ask_name)
    def test_tool_with_task(args, ctx):
        """Ask before there is a task, and use the answer in it."""
        return f"Hello, {ask_name(args, ctx).data['name']}!"
