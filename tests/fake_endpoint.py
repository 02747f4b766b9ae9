"""A scripted server on loopback, for Chat Completions and the Responses API. It streams when it is asked to."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "data: [DONE]\n\n"
USAGE = {"prompt_tokens": 11, "completion_tokens": 7}


def completion(text, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": USAGE}


def chunk(text=None, finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": {"content": text, **delta}, "finish_reason": finish_reason}]}


def response(text, status="completed", **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}]
    usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
    return {"object": "response", "status": status, "error": None, "output": output, "usage": usage} | fields


@dataclass
class Stream:
    events: object
    """A dict is one event, text or bytes go as they stand, and a threading.Event is waited for."""
    dies: bool = False
    """The connection ends without HTTP's own mark of the end."""


@dataclass
class Answer:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    held: bool = False
    """Whether the answer is held back until the server closes."""
    ignores_stream: bool = False


def _halves(text):
    return (text[: len(text) // 2], text[len(text) // 2 :]) if isinstance(text, str) else (text,)


def chat_stream(body, with_usage=True):
    (choice,) = body["choices"]
    message = choice.get("message", {})
    deltas = [chunk(**{name: half}) for name in message.keys() - {"role"} for half in _halves(message[name])]
    end = {"choices": [{"delta": {}} | {name: choice[name] for name in choice.keys() - {"message"}}]}
    counts = [{"choices": [], "usage": body.get("usage")}] * with_usage
    end["choices"][0].setdefault("finish_reason", "stop")
    return [chunk("", role="assistant"), *deltas, end, *counts, DONE]


def response_stream(body):
    parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
    texts = [half for part in parts for half in _halves(part.get("text", ""))]
    return [
        {"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}},
        *({"type": "response.output_item.added", "item": {"type": item["type"]}} for item in body["output"]),
        *({"type": "response.output_text.delta", "delta": text} for text in texts),
        {"type": f"response.{body['status']}", "response": body},
    ]


class FakeEndpoint(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.paths, self.headers = [], []
        """The path and the headers of each POST that has arrived."""
        self.improvise = None
        """Gives the answer to a request, once the script has ended."""
        self.models = Answer({"data": [{"id": "scripted"}, {"id": "m"}]})
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answers, self.requests, self.closing = [], [], threading.Event()

    @property
    def keys(self):
        return [headers.get("Authorization", "").removeprefix("Bearer ") for headers in self.headers]

    def script(self, *answers):
        self.answers += answers

    def answer_to(self, request):
        self.requests.append(request)
        try:
            answer = self.answers.pop(0)
        except IndexError:
            answer = self.improvise(request) if self.improvise else Answer({"error": "script ended"}, 400)
        return Answer((response if "input" in request else completion)(answer)) if isinstance(answer, str) else answer

    @contextlib.contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                self.closing.set()
                self.shutdown()

    def user_message(self, number):
        return self.requests[number]["messages"][-1]["content"]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(self.server.models, {})

    def do_POST(self):
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        with contextlib.suppress(json.JSONDecodeError, ConnectionError):  # its client was killed
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.answer(self.server.answer_to(request), request)

    def answer(self, answer, request):
        if answer.held:
            self.server.closing.wait(120)
        body = answer.body
        if request.get("stream") and answer.status == 200 and isinstance(body, dict) and not answer.ignores_stream:
            if body.get("choices"):
                body = Stream(chat_stream(body, "stream_options" in request))
            elif "output" in body:
                body = Stream(response_stream(body))
        with contextlib.suppress(ConnectionError):
            if isinstance(body, Stream):
                self.stream(answer, body)
            else:
                content = (body if isinstance(body, str) else json.dumps(body)).encode()
                self.begin(answer, {"Content-Length": str(len(content))})
                self.wfile.write(content)

    def begin(self, answer, headers):
        self.send_response(answer.status)
        for name, value in {"Connection": "close", **headers, **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def stream(self, answer, stream):
        self.begin(answer, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in stream.events:
            if isinstance(event, threading.Event):
                event.wait(120)
                continue
            if isinstance(event, dict):
                event = f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
            if content := event.encode() if isinstance(event, str) else event:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        if not stream.dies:
            self.wfile.write(b"0\r\n\r\n")

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
