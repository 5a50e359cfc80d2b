"""What can stand between the product and a scripted server: TLS, and proxies."""

import select
import shutil
import socket
import ssl
import subprocess
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest


def serve_tls(server, folder):
    """Makes a scripted server speak TLS as `localhost` and `model.test`. Returns the file of its certificate."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert.pem -subj /CN=localhost -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=DNS:localhost,DNS:model.test"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key")
    server._server.socket = context.wrap_socket(server._server.socket, server_side=True)
    return folder / "cert.pem"


class Tunnel(ThreadingTCPServer):
    """A proxy for CONNECT and SOCKS 5. Whatever host is asked for, it connects to that port on loopback."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _TunnelHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.status = 200
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _TunnelHandler(StreamRequestHandler):
    def handle(self):
        port = self._socks() if self.rfile.peek(1)[:1] == b"\5" else self._connect()
        if self.server.status != 200:
            return
        with socket.create_connection(("127.0.0.1", port)) as target:
            other = {target: self.connection, self.connection: target}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[source].sendall(data)

    def _connect(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.server.requests.append(head)
        self.wfile.write(b"HTTP/1.1 %d Proxy\r\ncontent-length: 0\r\n\r\n" % self.server.status)
        return int(head.split()[1].rpartition(":")[2])

    def _socks(self):
        read = self.rfile.read
        read(read(2)[1])
        self.wfile.write(b"\5\0")
        assert read(4) == b"\5\1\0\3", "the client should send a name, and not look it up"
        self.server.requests.append(read(read(1)[0]).decode())
        port = int.from_bytes(read(2))
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        return port
