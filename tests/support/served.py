"""`agentcli serve`, running in a scratch home."""

import json
import signal

import httpx

from support.home import wait_for

TOKEN = "a-token-for-the-tests"


class Served:
    """It listens on a free port. Without `token`, it makes its own."""

    def __init__(self, home, *flags, token=TOKEN, port=0, **options):
        env = home.env | ({"AGENTCLI_SERVE_TOKEN": token} if token else {})
        self.running = home.start("serve", "--port", str(port), *flags, env=env, **options)
        wait_for(lambda: self.running.out.endswith("\n") or self.running.process.poll() is not None, "a link")
        self.link = self.running.out.strip()
        assert self.link, self.running.err
        self.url, _, made = self.link.partition("#token=")
        self.port, self.token = httpx.URL(self.url).port, token or made
        self.http = self.client(authorization=f"Bearer {self.token}")

    def client(self, **headers):
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False)

    def post(self, path, status=200, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def stop(self):
        return self.running.signal(signal.SIGTERM)


def events(response):
    """Yields the data of a stream of server-sent events."""
    assert response.status_code == 200, response.read()
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))
