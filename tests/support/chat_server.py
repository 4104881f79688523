"""A scripted chat server on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def by_reference(request):
    """Reply as a fair judge would, preferring the answer that equals the reference."""
    parts = dict(re.findall(r"<(\w+) \w+>\n(.*?)\n</", request["messages"][0]["content"], re.DOTALL))
    right = [side for side in "AB" if parts[f"answer_{side}"] == parts["reference"]]
    return f"Verdict: {right[0] if len(right) == 1 else 'tie'}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], request))
        self.server.headers = self.headers
        reply = self.server.reply(request)
        status, body = reply if isinstance(reply, tuple) else (200, {"choices": [{"message": {"content": reply}}]})
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    """A chat server on loopback. Set its `reply` to a function of the request that returns text or (status, body)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as running:
        running.requests, running.reply = [], by_reference
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()
