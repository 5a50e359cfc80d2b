"""An editor's end of the Agent Client Protocol, written without the library that agentcli uses."""

import itertools
import json
import subprocess
import threading

from support.home import BIN, wait_for


def text(words):
    return {"type": "text", "text": words}


class Editor:
    def __init__(self, home, *flags):
        self.home = home
        self.messages = []  # of both sides, in order, each with whether the editor sent it
        self._ids = (f"e{number}" for number in itertools.count())
        self._answered = set()
        self._stderr = home.dir / f"acp-stderr-{len(home.started)}"
        with self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [BIN / "agentcli", "acp", *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=home.env,
                cwd="/",
                start_new_session=True,
            )
        home.started.append(self.process)
        self._lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.about = self.call("initialize", protocolVersion=1, clientCapabilities={})

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self._lines.append(line)
                self.messages.append((False, json.loads(line)))

    @property
    def received(self):
        return [message for is_ours, message in self.messages if not is_ours]

    def write(self, **message):
        self.messages.append((True, message := {"jsonrpc": "2.0"} | message))
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def request(self, method, **params):
        self.write(id=(request_id := next(self._ids)), method=method, params=params)
        return request_id

    def find_response(self, request_id):
        return next((each for each in self.received if each.get("id") == request_id), None)

    def result(self, request_id):
        response = wait_for(lambda: self.find_response(request_id), "a response")
        assert "result" in response, response
        return response["result"]

    def call(self, method, **params):
        return self.result(self.request(method, **params))

    def error(self, method, **params):
        request_id = self.request(method, **params)
        return wait_for(lambda: self.find_response(request_id), "a response")["error"]

    def new(self, *servers):
        opened = self.call("session/new", cwd=str(self.home.dir), mcpServers=list(servers))
        self.session = opened["sessionId"]
        return opened

    def load(self, session):
        self.session = session
        return self.call("session/load", sessionId=session, cwd=str(self.home.dir), mcpServers=[])

    def send(self, *blocks):
        prompt = [text(each) if isinstance(each, str) else each for each in blocks]
        return self.request("session/prompt", sessionId=self.session, prompt=prompt)

    def prompt(self, *blocks):
        return self.result(self.send(*blocks))["stopReason"]

    def cancel(self):
        self.write(method="session/cancel", params={"sessionId": self.session})

    def question(self):
        """Waits for a permission request that it has not returned before."""

        def find():
            asked = (each for each in self.received if each.get("method") == "session/request_permission")
            return next((each for each in asked if each["id"] not in self._answered), None)

        self._answered.add((request := wait_for(find, "a permission request"))["id"])
        return request

    def answer(self, option):
        request = self.question()
        self.write(id=request["id"], result={"outcome": {"outcome": "selected", "optionId": option}})
        return request["params"]

    def updates(self, kind):
        sent = (each["params"]["update"] for each in self.received if each.get("method") == "session/update")
        return [each for each in sent if each["sessionUpdate"].startswith(kind)]

    def said(self, kind="agent_message_chunk"):
        return "".join(each["content"].get("text", "") for each in self.updates(kind))

    @property
    def calls(self):
        """Each tool call, as its updates have left it."""
        calls = {}
        for update in self.updates("tool_call"):
            if update["sessionUpdate"] == "tool_call":
                calls[update["toolCallId"]] = {}
            calls[update["toolCallId"]] |= update
        return list(calls.values())

    def close(self):
        """Goes away, and waits until agentcli has closed its end."""
        self.process.stdin.close()
        self._reader.join(60)
        assert not self._reader.is_alive() and len(self._lines) == len(self.received), self._lines[-1]
        assert "Traceback" not in self._stderr.read_text(), self._stderr.read_text()
        return self.process.wait(30)
