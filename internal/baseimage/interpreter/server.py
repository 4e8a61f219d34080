"""The HTTP server that E2B's code interpreter packages talk to. Each context is a process of kernel.py."""

import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT = 49999
MAX_REQUEST = 16 << 20
MAX_CONTEXTS = 64
# How often a running cell checks that its client is still connected, in seconds.
POLL_INTERVAL = 0.25
END = b'{"type": "end"}\n'
DIED = b'{"type": "error", "name": "KernelDied", "value": "the context has exited and will be restarted", "traceback": ""}\n'


class RequestError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kernel:
    def __init__(self, cwd: str) -> None:
        cells, events = os.pipe(), os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("kernel.py")), str(cells[0]), str(events[1])],
            pass_fds=(cells[0], events[1]),
            cwd=cwd,
            start_new_session=True,
        )
        os.close(cells[0])
        os.close(events[1])
        self.cells = os.fdopen(cells[1], "wb", buffering=0)
        # The queue is short, so a cell blocks if it writes faster than its client reads.
        self.events: queue.Queue[bytes] = queue.Queue(16)
        self.alive = True
        threading.Thread(target=self.read_events, args=(events[0],), daemon=True).start()
        for _ in self.until_end():
            pass

    def read_events(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as lines:
            for line in lines:
                self.events.put(line)
        self.alive = False
        self.process.wait()
        self.events.put(DIED)
        self.events.put(END)

    def until_end(self) -> Iterator[bytes]:
        """Yields a cell's events, or empty bytes after each POLL_INTERVAL without one."""
        while True:
            try:
                event = self.events.get(timeout=POLL_INTERVAL)
            except queue.Empty:
                event = b""
            if event == END:
                return
            yield event

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        if language not in ("python", "bash"):
            raise RequestError(HTTPStatus.BAD_REQUEST, f"the language {language!r} is not supported: use python or bash")
        if not os.path.isdir(cwd):
            raise RequestError(HTTPStatus.BAD_REQUEST, f"there is no directory {cwd!r}")
        if len(contexts) >= MAX_CONTEXTS:
            raise RequestError(HTTPStatus.TOO_MANY_REQUESTS, f"there are {MAX_CONTEXTS} contexts, which is the limit")
        self.info = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.lock = threading.Lock()
        self.kernel = Kernel(cwd)
        contexts[self.info["id"]] = self

    def restart(self) -> None:
        self.kernel.send_signal(signal.SIGKILL)
        with self.lock:
            self.kernel = Kernel(self.info["cwd"])

    def run(self, code: str, env: dict[str, str], session_env: dict[str, str]) -> Iterator[bytes]:
        with self.lock:
            if not self.kernel.alive:
                self.kernel = Kernel(self.info["cwd"])
            if self.info["language"] == "bash":
                code = f"__import__('subprocess').run(['bash', '-c', {code!r}], check=True);"
            with suppress(BrokenPipeError):
                self.kernel.cells.write(json.dumps({"code": code, "env": env, "session_env": session_env}).encode() + b"\n")
            yield from self.kernel.until_end()


contexts: dict[str, Context] = {}
defaults: dict[str, Context] = {}
defaults_lock = threading.Lock()


def default_context(language: str) -> Context:
    with defaults_lock:
        if language not in defaults or defaults[language].info["id"] not in contexts:
            defaults[language] = Context(language, os.getcwd())
        return defaults[language]


def find_context(name: str) -> Context:
    if name not in contexts:
        raise RequestError(HTTPStatus.NOT_FOUND, f"Context {name} not found")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    def serve(self) -> None:
        try:
            self.route(self.read_json())
        except RequestError as error:
            self.reply(error.status, str(error))

    do_GET = do_POST = do_DELETE = serve

    def read_json(self) -> dict[str, Any]:
        size = int(self.headers.get("Content-Length", 0))
        if size > MAX_REQUEST:
            raise RequestError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "the request is over 16 MiB")
        with suppress(ValueError):
            if isinstance(body := json.loads(self.rfile.read(size) or "{}"), dict):
                return body
        raise RequestError(HTTPStatus.BAD_REQUEST, "the request is not a JSON object")

    def route(self, body: dict[str, Any]) -> None:
        language = body.get("language") or "python"
        match [self.command, *self.path.strip("/").split("/")]:
            case ["GET", "health"]:
                self.reply(HTTPStatus.OK, "OK")
            case ["POST", "execute"] if body.get("context_id") and body.get("language"):
                raise RequestError(HTTPStatus.BAD_REQUEST, "give a context or a language, not both")
            case ["POST", "execute"]:
                self.execute(find_context(body["context_id"]) if body.get("context_id") else default_context(language), body)
            case ["GET", "contexts"]:
                self.reply(HTTPStatus.OK, [context.info for context in list(contexts.values())])
            case ["POST", "contexts"]:
                self.reply(HTTPStatus.OK, Context(language, body.get("cwd") or os.getcwd()).info)
            case ["POST", "contexts", name, "restart"]:
                find_context(name).restart()
                self.reply(HTTPStatus.OK, {})
            case ["DELETE", "contexts", name]:
                find_context(name).kernel.send_signal(signal.SIGKILL)
                contexts.pop(name, None)
                self.reply(HTTPStatus.OK, {})
            case _:
                raise RequestError(HTTPStatus.NOT_FOUND, "there is no such route")

    def reply(self, status: HTTPStatus, content: object) -> None:
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def execute(self, context: Context, body: dict[str, Any]) -> None:
        """Streams a cell's events. The cell is interrupted if the client disconnects."""
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/x-ndjson")
        self.end_headers()
        gone = False
        # This server comes with the template's memory and lacks the session's variables, so the edge sends them.
        for event in context.run(str(body.get("code", "")), body.get("env_vars") or {}, body.get("session_env") or {}):
            if gone:
                continue
            try:
                self.wfile.write(event)
                gone = bool(select.select([self.connection], [], [], 0)[0])
            except OSError:
                gone = True
            if gone:
                context.kernel.send_signal(signal.SIGINT)

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    default_context("python")
    ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
