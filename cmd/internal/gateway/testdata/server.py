"""Serves inside a sandbox. It tells what it was sent, and its replies ask for more than they may have."""

import base64
import hashlib
import http.server
import json
import urllib.parse

GREEDY = (
    b"Set-Cookie: a=b\r\nClear-Site-Data: \"*\"\r\nService-Worker-Allowed: /\r\nAlt-Svc: h2=\":1\"\r\n"
    b"Strict-Transport-Security: max-age=1\r\nWWW-Authenticate: Basic\r\nX-Accel-Redirect: /a\r\n"
    b"Content-Security-Policy: sandbox allow-same-origin\r\nCache-Control: public\r\nX-Own: kept\r\n"
)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.serve
        raise AttributeError(name)

    def serve(self):
        target, write = self.requestline.split()[1], self.wfile.write
        self.close_connection = True
        if target.startswith("/status/"):
            head = b"HTTP/1.1 %s x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n" % target[8:].encode()
            return write(head + b"Content-Length: 6\r\n\r\n<html>")
        if self.headers["Upgrade"] == "websocket":
            return self.echo_messages()
        if target == "/nonsense":
            return write(b"nonsense\r\n\r\n")
        if target.startswith("/a/redirect?"):
            to = urllib.parse.unquote(target.split("?", 1)[1]).encode()
            return write(b"HTTP/1.1 307 Moved\r\nContent-Length: 0\r\nLocation: " + to + b"\r\n\r\n")
        write(b"HTTP/1.1 103 Early Hints\r\n" + GREEDY + b"\r\n")
        write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: Set-Cookie\r\n" + GREEDY + b"\r\n")
        if target == "/cut":
            return self.chunk(b"a part")
        if target == "/lines":
            while size := int(self.rfile.readline(), 16):
                self.chunk(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            seen = {"method": self.command, "target": target, "headers": str(self.headers), "body": body}
            self.chunk(json.dumps(seen).encode())
        write(b"0\r\nGrpc-Status: 0\r\n" + GREEDY + b"\r\n")

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def echo_messages(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.wfile.write(b"HTTP/1.1 101 Switching\rSet-Cookie: a=b\r\n")
        self.wfile.write(b"Connection: Upgrade\r\nUpgrade: websocket\r\n" + GREEDY)
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.wfile.write(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
        while head := self.rfile.read(6):
            data = bytes(byte ^ head[2 + i % 4] for i, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)

    def log_message(self, *_):
        pass


server = http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
