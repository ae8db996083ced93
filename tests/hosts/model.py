"""A stand-in for the model, which the test plays turn by turn.

It speaks OpenAI's Responses API and Gemini's API. A host's request waits until the test
says what the model does next.
"""

import contextlib
import json
import time
from itertools import count
from queue import Empty, Queue

from flask import Flask, Response, request

from tests.support.issuer import serve_in_thread

PATIENCE = 120


class Model:
    def __init__(self):
        self.origin = None
        #: The body of the host's latest request: all that the model knows.
        self.request = None
        self._requests, self._replies = Queue(), Queue()
        self._host = None
        self._ids = count(1)

    @contextlib.contextmanager
    def served(self):
        app = Flask(__name__)
        app.post("/v1/responses")(self._answer)
        app.post("/v1beta/models/<model>:streamGenerateContent")(self._answer)

        with serve_in_thread(app) as self.origin:
            try:
                yield self
            finally:
                self._replies.put("")

    def _answer(self, model=None):
        self._requests.put(request.get_json())
        return self._replies.get()

    def listen(self, host):
        """Wait for the first request of the process ``host``."""
        self._host = host
        self._next_request()

    def _next_request(self):
        until = time.monotonic() + PATIENCE

        while self._host.poll() is None and time.monotonic() < until:
            with contextlib.suppress(Empty):
                self.request = self._requests.get(timeout=0.2)
                return

        raise AssertionError("The host did not come back to the model.")

    def call(self, tool, /, **arguments):
        """Call one of the blog's tools, and give the text that reaches the model."""
        id = f"call_{next(self._ids)}"
        self._replies.put(self._calling(id, self.tool(tool), arguments))
        self._next_request()
        return self._result(id)

    def finish(self):
        """End the conversation in words, after which the host must succeed."""
        self._replies.put(self._saying("Done."))
        assert self._host.wait(PATIENCE) == 0

    def tool(self, name):
        """The definition of one of the blog's tools, as the model has it."""
        return self.tools[name]

    @property
    def tools(self):
        """The blog's tools, by their names there. Their schemas are ``parameters``."""
        return {
            tool["name"].rpartition("blog_")[2]: tool
            for tool in self._offered()
            if "blog_" in tool["name"] or tool.get("namespace") == "mcp__blog"
        }


class OpenAIModel(Model):
    def _offered(self):
        for each in self.request.get("tools", ()):
            if each["type"] == "namespace":
                yield from ({"namespace": each["name"]} | t for t in each["tools"])
            elif each["type"] == "function":
                yield each

    def _calling(self, id, tool, arguments):
        named = {key: tool[key] for key in ("name", "namespace") if key in tool}
        call = {"call_id": id, "arguments": json.dumps(arguments)}
        return self._reply({"type": "function_call"} | named | call)

    def _saying(self, text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return self._reply({"type": "message", "role": "assistant", "content": content})

    def _reply(self, item):
        number = next(self._ids)
        item |= {"id": f"item_{number}", "status": "completed"}
        response = {
            "id": f"resp_{number}",
            "object": "response",
            "created_at": 0,
            "model": self.request["model"],
            "status": "completed",
            "output": [item],
        }

        if not self.request.get("stream"):
            return response

        return _events(
            {"type": "response.created", "response": response | {"output": []}},
            {"type": "response.output_item.added", "output_index": 0, "item": item},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response},
        )

    def _result(self, id):
        [output] = [
            each["output"]
            for each in self.request["input"]
            if each.get("type") == "function_call_output" and each["call_id"] == id
        ]
        return output if isinstance(output, str) else _texts(output)


class GeminiModel(Model):
    def _offered(self):
        for group in self.request["tools"]:
            for each in group["functionDeclarations"]:
                yield each | {"parameters": each.get("parametersJsonSchema")}

    def _calling(self, id, tool, arguments):
        call = {"id": id, "name": tool["name"], "args": arguments}
        return self._reply({"functionCall": call})

    def _saying(self, text):
        return self._reply({"text": text})

    def _reply(self, part):
        content = {"role": "model", "parts": [part]}
        return _events({"candidates": [{"content": content, "finishReason": "STOP"}]})

    def _result(self, id):
        first, *rest = self.request["contents"][-1]["parts"]
        return "\n".join(
            [*first["functionResponse"]["response"].values(), _texts(rest)]
        )


def _texts(parts):
    return "\n".join(part["text"] for part in parts)


def _events(*events):
    stream = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
    return Response(stream, mimetype="text/event-stream")
