"""A server on loopback that streams answers which were generated before."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pytest_qlora.core.reply import Reply


class StreamHandler(BaseHTTPRequestHandler):
    def body(self) -> dict[str, Any]:
        return dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def start_stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def send_piece(self, text: str, finish_reason: str | None = None, **more: Any) -> None:
        """`more` are further fields of a chat's delta."""
        piece = {"delta": {"content": text, **more}} if "/chat/" in self.path else {"text": text}
        self.wfile.write(f"data: {json.dumps({'choices': [piece | {'finish_reason': finish_reason}]})}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Silent."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def listening(handler: type[StreamHandler]) -> Iterator[str]:
    """The URL of a server that runs for as long as the block."""
    with _Server(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()


def replaying(answer: Callable[[dict[str, Any]], Reply]) -> type[StreamHandler]:
    """`answer` takes a request's body."""

    class Replay(StreamHandler):
        def do_POST(self) -> None:
            reply = answer(self.body())
            calls = [
                {"index": index, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
                for index, call in enumerate(reply.tool_calls)
            ]
            self.start_stream()
            self.send_piece("", reasoning_content=reply.reasoning)
            self.send_piece(reply.text if calls and "/chat/" in self.path else reply.written, tool_calls=calls)
            self.send_piece("", reply.finish_reason)
            self.wfile.write(b"data: [DONE]\n\n")

    return Replay
