import fcntl
import json
import os
import subprocess
from importlib.metadata import distributions

import pytest
from jsonschema import Draft202012Validator

from support.editor import Editor

IS_ON = bool(os.environ.get("AGENTCLI_TEST_ACP"))
PACKAGES = ["acpx@0.19.1", "@agentclientprotocol/sdk@2.14.0"]


@pytest.fixture(autouse=True)
def needs_library():
    # `importorskip` would find this folder, which has the library's name.
    if not any(distributions(name="agent-client-protocol")):
        pytest.skip("the acp extra is not installed")


@pytest.fixture(scope="session")
def node_modules(request):
    if not IS_ON:
        pytest.skip("set AGENTCLI_TEST_ACP=1")
    folder = request.config.cache.mkdir("acp-clients")
    flags = ["--silent", "--no-audit", "--ignore-scripts", "--prefix", folder]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "package-lock.json").exists():
            subprocess.run(["npm", "install", *flags, *PACKAGES], check=True)
    return folder / "node_modules"


@pytest.fixture(scope="session")
def check_schema(request):
    """Checks the agent's messages against the protocol's stable schema, each as the type that its method has."""
    if not IS_ON:
        return lambda messages: None
    path = request.getfixturevalue("node_modules") / "@agentclientprotocol/sdk/schema/v1/schema.json"
    types = (whole := json.loads(path.read_text()))["$defs"]
    names = {(each.get("x-method"), name.endswith("Response")): name for name, each in types.items()}

    def check_type(value, name):
        Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": types}).validate(value)

    def check(messages):
        methods = {
            each["id"]: each["method"]
            for is_ours, each in messages
            if is_ours and {"id", "method"} <= each.keys()
        }
        for message in (each for is_ours, each in messages if not is_ours):
            Draft202012Validator(whole).validate(message)
            if "method" in message:
                check_type(message["params"], names[message["method"], False])
            elif "result" in message:
                check_type(message["result"], names[methods[message["id"]], True])
            else:
                check_type(message["error"], "Error")

    return check


@pytest.fixture
def start(home, check_schema):
    """Starts `agentcli acp` with some flags, and returns its editor."""
    editors = []

    def start(*flags):
        editors.append(Editor(home, *flags))
        return editors[-1]

    yield start
    for editor in editors:
        editor.close()
        check_schema(editor.messages)
