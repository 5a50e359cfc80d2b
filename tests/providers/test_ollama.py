"""A job and its follow-up turn on a real Ollama server, over each of its three protocols.

Needs AGENTCLI_TEST_OLLAMA=1, `ollama` on PATH and the [local] extra. The server is the test's own,
and its 1.8 GB model is kept in ~/.cache/agentcli-tests.
"""

import os
import shutil
import socket
import subprocess

import pytest
from platformdirs import user_cache_path

from support.home import wait_for

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("AGENTCLI_TEST_OLLAMA") != "1",
        reason="downloads 3.4 GB and takes minutes; set AGENTCLI_TEST_OLLAMA=1",
    ),
    pytest.mark.timeout(1800),
]

MODEL = "smollm2-tools"
# The model's own chat template knows nothing of tools.
MODELFILE = '''\
FROM WEIGHTS
PARAMETER stop <|im_end|>
TEMPLATE """<|im_start|>system
{{ .System }}{{ if .Tools }}

You have these tools:
<tools>
{{ range .Tools }}{{ .Function }}
{{ end }}</tools>
To use a tool, reply with only:
<tool_call>{"name": "tool_name", "arguments": {"parameter_name": "value"}}</tool_call>
When no tool is needed, or a tool has already responded, answer in plain words.{{ end }}<|im_end|>
{{ range .Messages }}{{ if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>user
The tool responded:
```
{{ .Content }}
```
Now continue, in your own words.<|im_end|>
{{ else if eq .Role "assistant" }}<|im_start|>assistant
{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end -}}
</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""
'''
CONFIG = """\
[providers.ollama]
api = "{api}"

[agents.main]
model = "ollama/{model}"
instructions = "You are a helpful assistant. Keep your answers short."
tools = ["count_primes"]
job_tools = false
max_steps = 4
model_settings = {{ temperature = 0, max_tokens = 120 }}

[tools.count_primes]
description = "Count the prime numbers below a limit."
parameters.limit = {{ type = "integer" }}
background = true
command = ["sh", "-c", "until [ -e gate-job ]; do sleep 0.2; done; echo There are 78498 primes below 1000000."]
"""


@pytest.fixture(scope="module")
def ollama_host(tmp_path_factory):
    from agentcli.providers.local.weights import download
    from agentcli.providers.vendors import DEFAULT_LOCAL_SOURCE

    folder = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{address[1]}",
        "OLLAMA_MODELS": str(user_cache_path("agentcli-tests") / "ollama"),
        "OLLAMA_NO_CLOUD": "1",
    }

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    def ollama(*args, check=True):
        return subprocess.run(["ollama", *args], env=env, cwd=folder, capture_output=True, check=check)

    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(["ollama", "serve"], env=env, stdout=log, stderr=log)
    try:
        wait_for(listening, "Ollama listen", seconds=120)
        if ollama("show", MODEL, check=False).returncode:
            # Plain files, in place of the symbolic links of the hub's cache.
            (weights := folder / "weights").mkdir()
            for file in download(DEFAULT_LOCAL_SOURCE, lambda *_: None).iterdir():
                shutil.copyfile(file, weights / file.name)
            (folder / "Modelfile").write_text(MODELFILE.replace("WEIGHTS", str(weights)))
            ollama("create", MODEL, "-q", "q8_0")
            shutil.rmtree(weights)
        yield env["OLLAMA_HOST"]
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_a_job_is_started_and_its_result_reported(home, ollama_host, api):
    home.env["OLLAMA_HOST"] = ollama_host
    home.config.write_text(CONFIG.format(api=api, model=MODEL))
    assert f"ollama/{MODEL}" in home.run("models", "ollama").out

    running = home.start("run", "--until-idle", "--jsonl", "Count the primes below 1000000.")
    wait_for(
        lambda: '"type":"finish"' in running.out or running.process.poll(), "the first turn", seconds=900
    )
    home.open_gate("job")
    outcome = running.finish(seconds=900)

    assert (outcome.code, outcome.end["turns"]) == (0, 2), outcome.err
    assert [call["args"] for call in outcome.payloads("tool-call")] == [{"limit": 1_000_000}]
    meanwhile, report = (turn["output"]["text"].replace(",", "") for turn in outcome.payloads("finish"))
    assert ("78498" in meanwhile, "78498" in report) == (False, True), outcome.end["text"]
    assert min(outcome.end["usage"]["inputTokens"], outcome.end["usage"]["outputTokens"]) > 0
