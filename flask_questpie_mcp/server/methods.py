"""From a message, whose caller is known, to what should happen next."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from mcp_types import INVALID_REQUEST, METHOD_NOT_FOUND
from mcp_types.methods import INPUT_REQUIRED_METHODS, SPEC_CLIENT_METHODS

from ..catalog import Catalog
from ..features.budgets import check_input, check_output_bytes
from ..features.operation import Result
from ..features.tool_flags import ToolFlags
from ..protocol.messages import Message, RPCError, encode, is_id
from ..protocol.revisions import HTTP_VERSIONS, LOCAL_VERSIONS, negotiate
from ..settings import Settings
from ..store.base import Store
from .elicitation import InputRequired
from .pipeline import Pipeline
from .prompt_methods import PromptMethods
from .replies import Reply, server_info
from .resource_methods import ResourceMethods
from .sessions import Session, Sessions
from .subscriptions import Subscription, SubscriptionMethods
from .tool_methods import ToolMethods
from .turn import Client, Turn, check_log_level

#: A reply, or something that only a transport can carry on with.
Next = Reply | Subscription | InputRequired
Method = Callable[[Turn], Next]

SESSION_HEADER = "Mcp-Session-Id"
_NEED_A_SESSION = ("resources/subscribe", "resources/unsubscribe")
_FOR_WORKLOADS = ("server/discover", "initialize", "ping", "logging/setLevel")


def method_name(message: Message) -> str:
    """The method, if it is safe to log: a caller can send any text as one."""
    return message.method if message.method in SPEC_CLIENT_METHODS else "unknown"


class Server:
    """The MCP methods of one app. A method that isn't offered is not found."""

    def __init__(
        self,
        catalog: Catalog,
        pipeline: Pipeline,
        store: Store,
        flags: ToolFlags,
        sessions: Sessions,
        settings: Settings,
    ) -> None:
        self._store = store
        self._sessions = sessions
        self._settings = settings
        tools = ToolMethods(catalog, pipeline, flags, settings)
        prompts = PromptMethods(catalog, pipeline, settings)
        resources = ResourceMethods(catalog, pipeline, settings)
        self.subscriptions = SubscriptionMethods(
            catalog, pipeline, resources, sessions, settings
        )
        completable: list[Any] = [*catalog.prompts.values(), *catalog.resources]
        self._offers = {
            "tools": bool(catalog.tools),
            "prompts": bool(catalog.prompts or catalog.providers),
            "resources": bool(catalog.resources),
            "completions": any(each.completes for each in completable),
        }
        shared: dict[str, Method] = {"tools/list": tools.list, "tools/call": tools.call}
        self._legacy: dict[str, Method] = {
            "initialize": self._initialize,
            "ping": lambda turn: turn.reply({}),
            "logging/setLevel": self._set_log_level,
        }

        if self._offers["prompts"]:
            shared |= {"prompts/list": prompts.list, "prompts/get": prompts.get}

        if self._offers["resources"]:
            shared["resources/list"] = resources.list
            shared["resources/templates/list"] = resources.list_templates
            shared["resources/read"] = resources.read
            self._legacy["resources/subscribe"] = self.subscriptions.subscribe
            self._legacy["resources/unsubscribe"] = self.subscriptions.unsubscribe

        if self._offers["completions"]:
            shared["completion/complete"] = prompts.complete

        self._legacy |= shared
        self._modern: dict[str, Method] = shared | {
            "server/discover": self._discover,
            "subscriptions/listen": self.subscriptions.listen,
        }

    def answer(self, turn: Turn) -> Next:
        message = turn.message

        if message.modern:
            turn.read_log_level()
        elif message.method != "initialize":
            self._resume_session(turn)

        if not message.is_request:
            self._forward(turn)
            return Reply(status=202)

        try:
            return self._method(message, turn.client)(turn)
        except InputRequired as needed:
            turn.signal.check()
            check_output_bytes(encode(needed.requests), self._settings)
            return self._ask_modern(needed, turn) if message.modern else needed

    def open_session_stream(self, turn: Turn) -> Next:
        self._require_session(turn)

        if not (turn.client.streams and turn.client.waits):
            raise _only_post()

        return self.subscriptions.listen_to_session(turn)

    def end_session(self, turn: Turn) -> Next:
        self._sessions.end(self._require_session(turn))
        return Reply(status=204)

    def _method(self, message: Message, client: Client) -> Method:
        name = message.method or ""
        method = (self._modern if message.modern else self._legacy).get(name)

        if (
            (name == "subscriptions/listen" and not _notifies(client))
            or (name in _NEED_A_SESSION and client.session is None)
            or (
                client.transport == "workload"
                and name not in (*_FOR_WORKLOADS, "tools/call")
            )
            or method is None
        ):
            # To a legacy client, 404 would mean that its session has ended.
            status = 404 if message.modern else 200
            raise RPCError(
                METHOD_NOT_FOUND, "Method not found.", "not_found", status=status
            )

        return method

    def _discover(self, turn: Turn) -> Reply:
        versions = HTTP_VERSIONS if turn.client.headers else LOCAL_VERSIONS
        result = self._introduce(turn.client, _notifies(turn.client))
        return turn.reply({"supportedVersions": versions[::-1]} | result)

    def _initialize(self, turn: Turn) -> Reply:
        client, params = turn.client, turn.message.params
        versions = HTTP_VERSIONS if client.headers else LOCAL_VERSIONS
        version = negotiate(params.get("protocolVersion"), versions)
        check_input(params.get("capabilities"), self._settings)
        session = Session.start(version, params.get("capabilities"))
        headers = []

        if client.headers is None:
            client.session = session
        elif client.meets and client.signer.ready:
            client.session = session
            headers = [(SESSION_HEADER, self._sessions.token(session, turn.owner))]

        reply = turn.reply(
            {"protocolVersion": version, "serverInfo": server_info(self._settings)}
            | self._introduce(client, _notifies(client) and client.session is not None)
        )
        reply.headers = headers
        return reply

    def _introduce(self, client: Client, notifies: bool) -> Result:
        offered = [kind for kind, offers in self._offers.items() if offers]

        if client.transport == "workload":
            offered = [kind for kind in offered if kind == "tools"]

        capabilities: dict[str, dict[str, bool]] = {kind: {} for kind in offered}

        if notifies:
            for kind in capabilities.keys() - {"completions"}:
                feature = "subscribe" if kind == "resources" else "listChanged"
                capabilities[kind][feature] = True

        if capabilities:
            capabilities["logging"] = {}

        result: Result = {"capabilities": capabilities}

        if self._settings.instructions:
            result["instructions"] = self._settings.instructions

        return result

    def _set_log_level(self, turn: Turn) -> Reply:
        level = check_log_level(turn.message.params.get("level"))

        if turn.client.session is not None:
            self._sessions.set_log_level(turn.client.session, level)

        return turn.reply({})

    def _ask_modern(self, needed: InputRequired, turn: Turn) -> Reply:
        reply = turn.reply(
            {
                "resultType": "input_required",
                "inputRequests": needed.requests,
                "requestState": turn.sign_answers(needed.answers),
            }
        )
        reply.outcome = "input_required"
        return reply

    def _resume_session(self, turn: Turn) -> None:
        client, message = turn.client, turn.message
        token = client.headers and client.meets and client.headers(SESSION_HEADER)

        if token:
            client.session = self._sessions.from_token(token, turn.owner)

        turn.log_level = "info"

        if client.session is None:
            return

        message.version = client.session.version

        if message.id is not None and message.method in INPUT_REQUIRED_METHODS:
            topic = client.session.topic("cancel", message.id)
            stop = self._store.subscribe(topic, partial(_cancel, turn))
            turn.cleanups.append(stop)

        turn.log_level = self._sessions.log_level(client.session) or "info"

    def _require_session(self, turn: Turn) -> Session:
        if turn.client.meets:
            self._resume_session(turn)

        if turn.client.session is None:
            raise _only_post()

        return turn.client.session

    def _forward(self, turn: Turn) -> None:
        """Pass an answer or a cancellation to whichever worker has the call.

        Their topics are the session's, and the session is the caller's alone.
        """
        message, session = turn.message, turn.client.session
        cancelled = message.params.get("requestId")

        if session is None:
            return

        if message.method is None and message.id is not None:
            answer = message.params.get("result")
            check_input(answer, self._settings)
            self._sessions.answer(session, message.id, encode(answer))
        elif message.method == "notifications/cancelled" and is_id(cancelled):
            self._store.publish(session.topic("cancel", cancelled), b"")


def _only_post() -> RPCError:
    # 405 is what tells a client that there is no stream or session to be had.
    return RPCError(
        INVALID_REQUEST,
        "Send MCP messages with POST.",
        status=405,
        headers=[("Allow", "POST")],
    )


def _notifies(client: Client) -> bool:
    return client.meets and client.transport != "workload"


def _cancel(turn: Turn, message: bytes | None) -> None:
    if message is not None:
        turn.signal.cancel()
