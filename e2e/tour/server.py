"""Answers each request with a token and a count. Neither is ever on disk."""

import itertools
import secrets
from http.server import BaseHTTPRequestHandler, HTTPServer

token = secrets.token_hex(8)
counter = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"token {token} count {next(counter)}\n".encode())


HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
