"""Handlers that declare their arguments with type hints."""

from __future__ import annotations

import dataclasses
import datetime as dt
import functools
import inspect
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Optional, TypedDict

import mcp_types
import pydantic
import pytest
from flask_login import login_required
from pydantic import Field

from flask_questpie_mcp import ConfigurationError, Context
from tests.support.apps import make_app
from tests.support.wire import Wire

if TYPE_CHECKING:
    import flask_questpie_mcp as unimported
    from tests.elsewhere import Unimported


class User(pydantic.BaseModel):
    name: str


class Account(User):
    password: str


@dataclasses.dataclass
class Point:
    x: int


class Tree(TypedDict):
    value: int
    children: list[Tree]


def serve(handler, **options):
    app, mcp = make_app()
    mcp.tool("tool", access=True, scopes=False, **options)(handler)
    return Wire(app, "ann")


def arguments_of(wire):
    return wire.tools()["tool"]["inputSchema"]["properties"]


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def add(a: int, b: int = 1) -> int:
    return a + b


def add_more(start, a: int, b: int = 1, *, secret: str = "") -> int:
    return start + a + b


def passes_self_on(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        return method(self, *args, **kwargs)

    return wrapper


class PassesOn:
    def __init__(self, function):
        self.function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def run(function, *args, **kwargs):
    return function(*args, **kwargs)


def states_signature(function):
    wrapper = functools.wraps(function)(lambda *a, **k: run(function, *a, **k))
    wrapper.__signature__ = inspect.signature(function)
    return wrapper


class Adder:
    def __call__(self, a: int, b: int = 1):
        return a + b

    @passes_on
    def method(self, a: int, /, *, b: int = 1):
        return a + b

    @passes_self_on
    def other(self, a: int, b: int = 1):
        return a + b


@pytest.mark.parametrize(
    "handler",
    [
        add,
        passes_on(passes_on(add)),
        functools.cache(add),
        functools.partial(add_more, 0, secret="s"),
        passes_on(functools.partial(passes_on(add_more), 0, secret="s")),
        Adder(),
        Adder().method,
        Adder().other,
        PassesOn(add),
        states_signature(add),
        functools.wraps(add)(lambda *a, **k: run(add, *a, **k)),
    ],
)
def test_arguments_come_from_the_signature(handler):
    wire = serve(handler)
    assert wire.tools()["tool"]["inputSchema"] == {
        "type": "object",
        "properties": {
            "a": {"type": "integer"},
            "b": {"type": "integer", "default": 1},
        },
        "required": ["a"],
        "additionalProperties": False,
    }
    assert wire.value("tool", {"a": "2", "b": None}) == {"value": 3}
    assert wire.error("tool", {"a": 1, "secret": "x"})[1] == "secret: Unknown field."


def bare(args, ctx):
    return [args, ctx.principal.id]


def annotated(args: dict[str, Any], ctx: Context) -> User:
    return bare(args, ctx)


def loosely(given: Mapping[str, Any] | None, c: object, extra: int = 1):
    return bare(given, c)


def nothing(_: None, ctx: Optional[Context] = None):  # noqa: UP045
    return bare(_, ctx)


def as_typed_dict(args: Tree, ctx: Annotated[Context, "x"]):
    return bare(args, ctx)


def unresolved(args: Unimported[int], ctx: unimported.Context):
    return bare(args, ctx)


def injects(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(7, *args, **kwargs)

    return wrapper


@injects
def injected(number: int, args: dict, ctx: Context):
    return bare(args, ctx)


@injects
def renamed(session: Wire, params: dict, c):
    return bare(params, c)


@injects
def variadic(number: int, *both):
    return bare(*both)


def mistyped(args: dict, ctx: dict):
    return bare(args, ctx)


def appends(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, number=7, **kwargs)

    return wrapper


@appends
def appended(params: dict, c: Context, number: int):
    return bare(params, c)


def converts_a_slice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(Point(1), *args[1:], **kwargs)

    return wrapper


def converts_in_place(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = (Point(1), args[1])
        return function(*args, **kwargs)

    return wrapper


def converts_by_name(function):
    return functools.wraps(function)(lambda _, *a, **k: function(Point(1), *a, **k))


def converts_without_keywords(function):
    return functools.wraps(function)(lambda *both: function(Point(1), both[1]))


class Converts:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, args, ctx):
        return self.__wrapped__(Point(1), ctx)


def converts_under_the_same_name(function):
    return functools.wraps(function)(lambda point, ctx: function(Point(1), ctx))


def convert(function, args, ctx):
    return function(Point(1), ctx)


def converts_in_a_helper(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return convert(function, *args, **kwargs)

    return wrapper


def converted(point: Point, ctx: Context):
    return bare({}, ctx)


def adapts(function):
    @functools.wraps(function)
    def wrapper(args, ctx):
        return function(1, 2) and bare(args, ctx)

    return wrapper


@pytest.mark.parametrize(
    "handler",
    [
        *(bare, annotated, loosely, nothing, as_typed_dict, unresolved),
        *(mistyped, appended),
        converts_by_name(converted),
        converts_without_keywords(converted),
        converts_under_the_same_name(converted),
        passes_on(Converts(converted)),
        lambda *both: bare(*both),
        lambda a, b: bare(a, b),
        lambda ctx, other: bare(ctx, other),
        passes_on(annotated),
        passes_on(adapts(add)),
        functools.partial(lambda first, args, ctx: bare(args, ctx), 1),
    ],
)
def test_a_handler_of_args_and_ctx_takes_no_arguments_from_its_signature(handler):
    wire = serve(handler)
    assert arguments_of(wire) == {}
    assert "outputSchema" not in wire.tools()["tool"]
    assert wire.value("tool") == {"value": [{}, "ann"]}


@pytest.mark.parametrize("handler", [injected, renamed])
def test_a_decorator_that_injects_is_refused_without_an_input_schema(handler):
    with pytest.raises(ConfigurationError, match="needs 'input_schema'"):
        serve(handler)

    assert serve(handler, input_schema={}).value("tool") == {"value": [{}, "ann"]}


@pytest.mark.parametrize(
    ("handler", "arguments"),
    [
        (variadic, {"number": 1}),
        (converts_a_slice(converted), {"point": {"x": 1}}),
        (converts_in_place(converted), {"point": {"x": 1}}),
        (converts_in_a_helper(converted), {"point": {"x": 1}}),
    ],
)
def test_a_decorator_that_fails_with_the_signature_is_named(handler, arguments, caplog):
    assert serve(handler).error("tool", arguments)[0] == "internal"
    assert "needs 'input_schema'" in caplog.text
    assert serve(handler, input_schema={}).value("tool") == {"value": [{}, "ann"]}


def test_a_handlers_own_error_is_not_blamed_on_its_decorator(caplog):
    @passes_on
    def handler(a: int):
        return a + ""

    assert serve(handler).error("tool", {"a": 1})[0] == "internal"
    assert "TypeError" in caplog.text and "input_schema" not in caplog.text


def test_a_decorator_that_changes_nothing_keeps_the_signature():
    def ctx_first(ctx: Context, name: str, data: dict): ...

    assert list(arguments_of(serve(login_required(converted)))) == ["point"]
    assert list(arguments_of(serve(login_required(ctx_first)))) == ["name", "data"]


def test_a_decorator_may_spread_a_resources_variables():
    app, mcp = make_app()

    def spreads(function):
        @functools.wraps(function)
        def wrapper(args, ctx):
            return function(ctx.principal.id, **args)

        return wrapper

    @mcp.resource("notes://{title}", access=True, scopes=False)
    @spreads
    def note(user: str, title: str):
        return f"{user} {title}"

    result = Wire(app, "ann").result("resources/read", {"uri": "notes://a"})
    assert result["contents"][0]["text"] == "ann a"


def test_an_input_schema_means_args_and_ctx():
    def handler(user: User, ctx: Context):
        return {"name": user.name}

    assert serve(handler, input_schema=User).value("tool", {"name": "a"}) == {
        "name": "a"
    }

    with pytest.raises(ConfigurationError, match=r"takes \(args, ctx\)"):
        serve(lambda: None, input_schema=User)


def test_the_context_goes_to_its_annotation_or_its_name():
    def first(c: Context, text: str):
        return [text, c.principal.id]

    def optional(text: str | None = None, c: Context | None = None):
        return [text, c.principal.id]

    def named(text: str, ctx):
        return [text, ctx.principal.id]

    for handler in (first, optional, named):
        wire = serve(handler)
        assert list(arguments_of(wire)) == ["text"]
        assert wire.value("tool", {"text": "x"}) == {"value": ["x", "ann"]}


def test_an_iterable_of_numbers_is_not_args():
    def total(items: Iterable[int], ctx: Context):
        return sum(items)

    assert serve(total).value("tool", {"items": [1, "2"]}) == {"value": 3}


def test_an_optional_argument_may_be_mirrored_in_a_header():
    header = Field(json_schema_extra={"x-mcp-header": "Region"})

    def handler(region: Annotated[str | None, header] = None): ...

    assert arguments_of(serve(handler))["region"]["type"] == "string"


def test_a_handler_may_take_nothing():
    assert serve(lambda: {"up": True}).value("tool") == {"up": True}


def test_parameters_get_python_objects():
    class Local(pydantic.BaseModel):
        on: dt.date

    received = []

    def handler(local: Local, point: Point, tree: Tree, data: bytes, anything=None):
        received.extend([local, point, tree, data, anything])

    leaf = {"value": "2", "children": []}
    serve(handler).call(
        "tool",
        {
            "local": {"on": "2025-03-01"},
            "point": '{"x": 1}',
            "tree": {"value": 1, "children": [leaf]},
            "data": "aGk=",
            "anything": "1",
        },
    )
    assert received == [
        Local(on=dt.date(2025, 3, 1)),
        Point(1),
        {"value": 1, "children": [{"value": 2, "children": []}]},
        b"hi",
        "1",
    ]


def test_any_name_and_each_way_to_describe_a_parameter():
    def handler(
        json: Annotated[int, "Plain."],
        _id: Annotated[int, Field(description="Annotated.")],
        model_config: int = Field(3, description="Default.", alias="from"),
    ):
        return [json, _id, model_config]

    wire = serve(handler)
    assert {k: v["description"] for k, v in arguments_of(wire).items()} == {
        "json": "Plain.",
        "_id": "Annotated.",
        "from": "Default.",
    }
    assert wire.value("tool", {"_id": 2, "json": 1}) == {"value": [1, 2, 3]}


def test_a_returned_model_is_the_output_schema():
    account = Account(name="ann", password="secret")

    def one() -> User:
        return account

    def many() -> list[User]:
        return [account]

    def maybe() -> User | None:
        return account

    assert list(serve(one).tools()["tool"]["outputSchema"]["properties"]) == ["name"]
    assert serve(one).value("tool") == {"name": "ann"}
    assert serve(many).value("tool") == {"value": [{"name": "ann"}]}
    assert "outputSchema" not in serve(maybe).tools()["tool"]
    assert serve(maybe).value("tool") == {"name": "ann"}


def test_text_and_content_blocks_are_not_output_schemas():
    def text() -> str:
        return "hi"

    def blocks() -> list[mcp_types.TextContent]:
        return [mcp_types.TextContent(text="hi")]

    for wire in map(serve, (text, blocks)):
        assert "outputSchema" not in wire.tools()["tool"]
        assert wire.call("tool")["content"] == [{"type": "text", "text": "hi"}]


def test_a_signature_that_cannot_be_served_is_refused_when_declared():
    def missing(items: list[Unimported], ctx: Context): ...
    def opaque(wire: Wire): ...
    async def asynchronous(a: int): ...

    for handler, message in [
        (missing, r"list\[Unimported\].*TYPE_CHECKING"),
        (opaque, "can't be described.*Wire"),
        (asynchronous, "is async, which isn't supported.*plain function"),
        (lambda args: None, r"takes \(args, ctx\)"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            serve(handler)


def test_a_prompt_takes_its_arguments_from_its_signature():
    app, mcp = make_app()

    @mcp.prompt(access=True, scopes=False)
    def plan(days: Annotated[int, "How long."], start: dt.date | None = None):
        return f"{days + 1} {start}"

    wire = Wire(app)
    assert wire.result("prompts/list")["prompts"][0]["arguments"] == [
        {"name": "days", "description": "How long.", "required": True},
        {"name": "start", "required": False},
    ]
    params = {"name": "plan", "arguments": {"days": "2", "start": ""}}
    [message] = wire.result("prompts/get", params)["messages"]
    assert message["content"]["text"] == "3 None"


def test_a_resource_takes_its_variables_from_its_signature():
    app, mcp = make_app()
    mcp.resource("sums://{a}", access=True, scopes=False)(add)

    with pytest.raises(ConfigurationError, match="each of the URI's variables"):
        mcp.resource("other://{c}", access=True, scopes=False)(add)

    client = mcp.test_client(app)
    assert client.read_resource("sums://2").contents[0].text == "3"
    error = Wire(app).send("resources/read", {"uri": "sums://two"})["error"]
    assert error["data"]["questpie/error"]["code"] == "not_found"


def test_plain_types_do_not_import_pydantic():
    code = """
import sys
from flask_questpie_mcp import QuestpieMCP

@QuestpieMCP().tool(access=True, scopes=False)
def find(text: str, limit: int | None = None, exact: bool = False) -> list[str]: ...

assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_class_that_is_no_schema_is_named():
    _, mcp = make_app()

    with pytest.raises(ConfigurationError, match="not the class Wire"):
        mcp.tool("a", access=True, scopes=False, input_schema=Wire)(lambda a, ctx: a)
