"""One context of the code interpreter. It reads cells from one pipe and writes their events to another."""

import base64
import codecs
import json
import os
import select
import signal
import sys
import threading
import time
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class Reporter:
    """Sends events in order. Output that the cell or its children have already written is sent first."""

    def __init__(self, events: int) -> None:
        self.events = os.fdopen(events, "w")
        self.lock = threading.Lock()
        self.streams: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            reader, writer = os.pipe()
            os.dup2(writer, descriptor)
            os.close(writer)
            os.set_blocking(reader, False)
            self.streams[reader] = (name, codecs.getincrementaldecoder("utf-8")("replace"))
        threading.Thread(target=self.forward_output, daemon=True).start()

    def forward_output(self) -> None:
        while True:
            select.select(list(self.streams), [], [])
            with self.lock:
                self.drain()

    def drain(self) -> None:
        for reader, (name, decoder) in self.streams.items():
            try:
                data = os.read(reader, 1 << 20)
            except BlockingIOError:
                continue
            if text := decoder.decode(data):
                self.write({"type": name, "text": text, "timestamp": time.time_ns()})

    def write(self, event: dict[str, Any]) -> None:
        print(json.dumps(event, default=str), file=self.events, flush=True)

    def send(self, **event: Any) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        with self.lock:
            self.drain()
            self.write(event)

    def result(self, bundle: dict[str, Any], main: bool, **more: Any) -> None:
        for kind, value in bundle.items():
            if kind in FORMATS:
                more[FORMATS[kind]] = base64.b64encode(value).decode() if isinstance(value, bytes) else value
        self.send(type="result", is_main_result=main, **more)


def structured(value: object) -> dict[str, Any]:
    """Returns the JSON form of a DataFrame, dict or list, which is sent along with its text."""
    try:
        if type(value).__name__ == "DataFrame":
            frame = json.loads(value.to_json(orient="split", date_format="iso"))  # type: ignore[attr-defined]
            return {"data": {str(name): [row[i] for row in frame["data"]] for i, name in enumerate(frame["columns"])}}
        if isinstance(value, (dict, list)):
            return {"json": json.loads(json.dumps(value, allow_nan=False))}
    except (TypeError, ValueError):
        pass
    return {}


def make_shell(reporter: Reporter) -> Any:
    class Publisher(DisplayPublisher):  # type: ignore[misc]
        def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
            reporter.result(data, main=False)

    class Hook(DisplayHook):  # type: ignore[misc]
        def __call__(self, result: object = None) -> None:
            self.value = result
            super().__call__(result)

        def write_output_prompt(self) -> None:
            pass

        def write_format_data(self, format_dict: dict[str, Any], *_: Any) -> None:
            if isinstance(self.value, str):
                format_dict["text/plain"] = self.value
            reporter.result(format_dict, main=True, **structured(self.value))

    class Shell(InteractiveShell):  # type: ignore[misc]
        def _showtraceback(self, kind: type, value: BaseException, lines: list[str]) -> None:
            reporter.send(type="error", name=kind.__name__, value=str(value), traceback="\n".join(lines))

        def enable_gui(self, gui: object = None) -> None:
            pass

    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "NoColor", "separate_out2": ""}})
    return Shell.instance(config=config, displayhook_class=Hook, display_pub_class=Publisher)


def main() -> None:
    cells, events = int(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(cells, False)
    os.set_inheritable(events, False)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    sys.path[0] = ""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    reporter = Reporter(events)
    shell = make_shell(reporter)
    # SIGINT interrupts a running cell, and is ignored between cells.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    reporter.send(type="end")
    for line in os.fdopen(cells):
        cell = json.loads(line)
        os.environ.update({name: value for name, value in cell["session_env"].items() if name not in os.environ})
        before = {name: os.environ.get(name) for name in cell["env"]}
        os.environ.update(cell["env"])
        reporter.send(type="number_of_executions", execution_count=shell.execution_count)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shell.run_cell(cell["code"], store_history=True)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        reporter.send(type="end")


if __name__ == "__main__":
    main()
