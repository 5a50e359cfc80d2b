"""An MCP server behind a strict OAuth authorisation server, both on loopback in the test's process."""

import base64
import gzip
import hashlib
import itertools
import json
import secrets
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from support.scripted_mcp import answer


class ProtectedServer(ThreadingHTTPServer):
    """A refresh token works once. Using one twice revokes every token, as a real server may."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.script = {"results": {"whoami": {"content": [{"type": "text", "text": "ada"}]}}}
        self.is_open = False  # it asks for no token
        self.allows_registration = True
        self.about = {}  # more of what the authorisation server says of itself
        self.user_agrees = True
        self.call_scope = "read"
        self.clients = {}  # by id: the redirect URIs, and any secret
        self.codes = {}
        self.access = {}  # each valid token, with its scope
        self.refresh = {}
        self.grants = []  # the type of each successful token request
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in ({"content_type": "application/json"} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if body is None else json.dumps(body).encode())

    def do_GET(self):
        server, origin, url = self.server, self.server.origin, urlsplit(self.path)
        if url.path == "/resource-metadata":
            return self.reply(
                200, {"resource": server.url, "authorization_servers": [origin], "scopes_supported": ["read"]}
            )
        if url.path == "/.well-known/oauth-authorization-server":
            endpoints = [
                "authorization",
                "token",
                "revocation",
                *["registration"] * server.allows_registration,
            ]
            about = server.about | {
                "issuer": origin,
                "response_types_supported": ["code"],
                "code_challenge_methods_supported": ["S256"],
            }
            return self.reply(200, about | {f"{name}_endpoint": f"{origin}/{name}" for name in endpoints})
        if url.path != "/authorization":
            return self.reply(405 if url.path == "/mcp" else 404)
        query = dict(parse_qsl(url.query))
        if query["redirect_uri"] not in server.clients[query["client_id"]]["redirect_uris"]:
            return self.reply(400)
        server.codes[code := secrets.token_hex()] = query
        outcome = {"code": code} if server.user_agrees else {"error": "access_denied"}
        return self.reply(
            302, location=f"{query['redirect_uri']}?{urlencode(outcome | {'state': query['state']})}"
        )

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path == "/mcp":
            return self.mcp(json.loads(body))
        if self.path == "/registration":
            server.clients[client_id := secrets.token_hex()] = json.loads(body)
            return self.reply(
                201, json.loads(body) | {"client_id": client_id, "token_endpoint_auth_method": "none"}
            )
        with server.lock:
            if self.path == "/token":
                return self.token(dict(parse_qsl(body)))
            server.access.clear()
            server.refresh.clear()
            return self.reply(200)

    def token(self, form):
        server = self.server
        if form.get("client_secret") != server.clients.get(form.get("client_id"), {}).get("secret"):
            return self.reply(401, {"error": "invalid_client"})
        if form["grant_type"] == "refresh_token":
            scope = server.refresh.pop(form["refresh_token"], None)
        else:
            asked = server.codes.pop(form["code"])
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            fits = proof.decode().rstrip("=") == asked["code_challenge"] and form["resource"] == server.url
            scope = asked["scope"] if fits else None
        if scope is None:
            server.access.clear()
            server.refresh.clear()
            return self.reply(400, {"error": "invalid_grant"})
        access, refresh = f"SECRET-{secrets.token_hex()}", f"SECRET-{secrets.token_hex()}"
        server.access[access] = server.refresh[refresh] = scope
        server.grants.append(form["grant_type"])
        tokens = {"access_token": access, "refresh_token": refresh, "token_type": "Bearer"}
        return self.reply(200, tokens | {"expires_in": 3600, "scope": scope})

    def mcp(self, request):
        server = self.server
        scope = server.access.get(self.headers.get("authorization", "").removeprefix("Bearer "))
        challenge = f'Bearer resource_metadata="{server.origin}/resource-metadata"'
        if not server.is_open:
            if scope is None:
                return self.reply(401, www_authenticate=challenge)
            if request["method"] == "tools/call" and server.call_scope not in scope.split():
                lacking = f'{challenge}, error="insufficient_scope", scope="{server.call_scope}"'
                return self.reply(403, www_authenticate=lacking)
        response = answer(server.script, request)
        if response and str(result := response.get("result")).startswith("endless"):
            return self.flood(result)
        return self.reply(200 if response else 202, response)

    def flood(self, kind):
        piece, headers = b"x" * (1 << 20), {}
        if kind == "endless gzip":
            piece, headers = gzip.compress(piece), {"content_encoding": "gzip"}
        if kind == "endless event":
            headers = {"content_type": "text/event-stream"}
        self.reply(200, **headers)
        with suppress(ConnectionError):
            for each in itertools.repeat(piece):
                self.wfile.write(each)
