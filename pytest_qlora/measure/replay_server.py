"""A server on loopback that streams answers which were generated before."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class StreamHandler(BaseHTTPRequestHandler):
    def body(self) -> dict[str, Any]:
        return dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def start_stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def send_piece(self, text: str, finish_reason: str | None = None) -> None:
        piece = {"delta": {"content": text}} if "/chat/" in self.path else {"text": text}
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


def replaying(answer: Callable[[dict[str, Any]], tuple[str, bool]]) -> type[StreamHandler]:
    """`answer` takes a request's body, and gives the text and whether it was cut at the token limit."""

    class Replay(StreamHandler):
        def do_POST(self) -> None:
            text, truncated = answer(self.body())
            self.start_stream()
            self.send_piece(text)
            self.send_piece("", "length" if truncated else "stop")
            self.wfile.write(b"data: [DONE]\n\n")

    return Replay
