"""A scripted Chat Completions server on loopback."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    held: bool = False
    """Not sent until the server closes."""


class FakeEndpoint(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.keys = []
        self.improvise = None
        """Gives the answer to a request, once the script has ended."""
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers, self.requests, self.closing = [], [], threading.Event()

    def script(self, *answers):
        self.answers += answers

    def answer_to(self, request):
        self.requests.append(request)
        try:
            answer = self.answers.pop(0)
        except IndexError:
            answer = self.improvise(request) if self.improvise else Answer({"error": "script ended"}, 400)
        return Answer(completion(answer)) if isinstance(answer, str) else answer

    @contextlib.contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
            yield self
            self.closing.set()
            self.shutdown()

    def user_message(self, number):
        return self.requests[number]["messages"][-1]["content"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(Answer({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        self.server.keys.append(self.headers["Authorization"].removeprefix("Bearer "))
        with contextlib.suppress(json.JSONDecodeError, ConnectionError):  # its client was killed
            self.answer(self.server.answer_to(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def answer(self, answer):
        if answer.held:
            self.server.closing.wait(120)
        content = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in {"Content-Length": str(len(content)), **answer.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass
