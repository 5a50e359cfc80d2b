"""Every option of the commands that talk to a model, declared once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from agentcli.cli import flag_values as values


class Flag(NamedTuple):
    usage: str  # its names, then the placeholder of its value if it takes one
    help: str
    setting: str | None = None  # the key in `Settings` that it sets
    type: Any = str
    convert: Callable[[Any], Any] | None = None

    @property
    def names(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str:
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))

    @property
    def key(self) -> str:
        return self.usage.partition(" ")[0].removeprefix("--").replace("-", "_")


_MANY = list[str]

# fmt: off
GROUPS = {
    "Agent": [
        Flag("--config PATH", "The config file.", type=Path),
        Flag("--agent NAME", "An agent of the config."),
        Flag("--model -m PROVIDER/NAME", "The model to use instead of the agent's.", "model"),
        Flag("--base-url URL", "A compatible server; needs no config.", "base_url"),
        Flag("--instructions TEXT", "Replaces the agent's instructions.", "instructions"),
        Flag("--project-context", "Send the environment, AGENTS.md and skills.", "project_context"),
        Flag("--no-project-context", "Leave them out.", "project_context", convert=lambda _: False),
    ],
    "Safety": [
        Flag("--auto", "Change the workspace, and run shell in a sandbox, without asking.", "auto"),
        Flag("--no-auto", "Also leave the sandbox that the thread has kept.", "no_auto"),
        Flag("--plan", "Look and propose; change nothing.", "plan"),
        Flag("--no-plan", "End the plan mode that the thread or the config has.", "plan", convert=lambda _: False),
        Flag("--worktree", "Work in a git worktree of the thread's own.", "worktree"),
        Flag("--setup COMMAND", "Run this shell line once in the new worktree, first.", "setup"),
        Flag("--allow RULE", "Do not ask about a tool, or shell(git log *); repeatable.", "allow", _MANY),
        Flag("--deny RULE", "Refuse such calls, whatever allows them; repeatable.", "deny", _MANY),
        Flag("--no-deny", "Drop the deny rules that the thread has kept.", "no_deny"),
        Flag("--yes -y", "Run every tool without asking.", "allow", convert=lambda _: ["*"]),
        Flag("--before-tool-call COMMAND", "May skip a call.", "hooks.before_tool_call", convert=values.hook),
        Flag("--after-tool-call COMMAND", "Is told each result.", "hooks.after_tool_call", convert=values.hook),
    ],
    "Waiting": [
        Flag("--until-idle", "Wait for jobs, and let each result wake the agent.", "until_idle"),
        Flag("--max-idle DURATION", "Stop waiting after this much silence (5m).", "max_idle"),
        Flag("--detach", "Return at once; the run goes on until idle, with no terminal."),
        Flag("--timeout DURATION", "A limit for the run, sub-agents included; other jobs go on.", "timeout"),
        Flag("--fail-on-job-error", "Exit 1 if a job failed.", "fail_on_job_error"),
        Flag("--check COMMAND", "Not done until this shell line exits 0.", "check"),
        Flag("--no-check", "Drop the check that the thread has kept, or the config's.", "no_check"),
        Flag("--land", "Commit the work on your branch, once the check passes there.", "land"),
        Flag("--max-checks N", "Tries of that check (5).", "max_checks", int),
    ],
    "Memory": [
        Flag("--thread ID", "The thread to create or continue.", "thread"),
        Flag("--continue -c", "Continue this project's latest thread."),
        Flag("--here", "With -c: stay in this project (the default).", "here"),
        Flag("--anywhere", "With -c: the latest thread of any project.", "anywhere"),
        Flag("--resource ID", "The user or app that owns the thread.", "resource"),
        Flag("--no-memory", "Store nothing; background tools run inline."),
        Flag("--title TEXT", "The thread's title.", "title"),
        Flag("--metadata JSON", "The thread's metadata.", "metadata", convert=values.document),
        Flag("--memory-options JSON", "Mastra's memory options.", "memory", convert=values.memory_options),
        Flag("--last-messages N", "Send only this much history, or false.", "memory.last_messages",
             convert=values.count_or_false),
        Flag("--semantic-recall", "Recall what was said elsewhere.", "memory.semantic_recall"),
        Flag("--working-memory", "Let the agent keep notes.", "memory.working_memory"),
        Flag("--generate-title", "Have the model title the thread.", "memory.generate_title"),
        Flag("--context-tokens N", "Summarise history beyond this size.", "context_tokens", int),
        Flag("--save-per-step", "Flush the thread to disk after each step.", "save_per_step"),
    ],
    "Input": [
        Flag("--file -f PATH", "Attach text, an image or a PDF; repeatable.", type=list[Path]),
        Flag("--no-stdin", "Do not read piped input."),
        Flag("--messages FILE", "Messages as JSON or JSONL, ahead of the prompt."),
        Flag("--context FILE", "Messages that are sent and not stored.", "context", convert=values.messages),
    ],
    "Output": [
        Flag("--jsonl", "Every chunk, one JSON object a line."),
        Flag("--json", "The run-end payload alone."),
        Flag("--final", "The last message alone."),
        Flag("--schema FILE|JSON", "Print one object that fits this JSON Schema.", "schema", convert=values.document),
        Flag("--output-processor FILE.py:NAME", "Changes or drops chunks; repeatable.", "output_processors", _MANY,
             values.functions),
        Flag("--quiet -q", "Only the answer and errors."),
    ],
    "Tools": [
        Flag("--tool-choice CHOICE", "auto, none, required, or a tool's name.", "tool_choice"),
        Flag("--toolset NAME", "Add a toolset of the config; repeatable.", "toolsets", _MANY),
        Flag("--client-tools FILE", "Tools that the caller executes.", "client_tools", convert=values.document),
        Flag("--web-search", "Let the provider search the web.", "web_search"),
    ],
    "Limits": [
        Flag("--max-steps N", "Model requests in a turn (20; built-in agent 200; legacy 5).", "max_steps", int),
        Flag("--max-turns N", "Turns in a run (50).", "max_turns", int),
        Flag("--max-total-tokens N", "Tokens in a run, sub-agents included.", "max_total_tokens", int),
        Flag("--max-cost DOLLARS", "Estimated cost of a run, sub-agents included.", "max_cost", float),
        Flag("--max-retries N", "Retries of a failed request (2).", "max_retries", int),
    ],
    "Model": [
        Flag("--temperature X", "Sampling temperature.", "model_settings.temperature", float),
        Flag("--max-tokens N", "Longest answer of one step.", "model_settings.max_tokens", int),
        Flag("--top-p X", "Nucleus sampling.", "model_settings.top_p", float),
        Flag("--top-k N", "Top-k sampling.", "model_settings.top_k", int),
        Flag("--presence-penalty X", "Penalty on tokens already used.", "model_settings.presence_penalty", float),
        Flag("--frequency-penalty X", "Penalty on frequent tokens.", "model_settings.frequency_penalty", float),
        Flag("--stop TEXT", "A stop sequence; repeatable.", "model_settings.stop_sequences", _MANY),
        Flag("--seed N", "Sampling seed.", "model_settings.seed", int),
        Flag("--reasoning-effort LEVEL", "Such as low or high.", "model_settings.reasoning_effort"),
        Flag("--header 'K: V'", "An HTTP header; repeatable.", "headers", _MANY, values.headers),
        Flag("--provider-options JSON", "Options by provider name.", "provider_options", convert=values.document),
        Flag("--fallback-model MODEL", "Used once retries are spent; repeatable.", "fallback_models", _MANY),
    ],
    "Tracing": [
        Flag("--run-id ID", "The runId of every chunk.", "run_id"),
        Flag("--request-context KEY=VALUE", "For tools and hooks; repeatable.", "request_context", _MANY, values.pairs),
        Flag("--telemetry", "Export OpenTelemetry spans.", "telemetry.is_enabled"),
        Flag("--function-id NAME", "Names those spans.", "telemetry.function_id"),
        Flag("--no-record-inputs", "Keep prompts out of them.", "telemetry.record_inputs", convert=lambda _: False),
        Flag("--no-record-outputs", "Keep answers out of them.", "telemetry.record_outputs", convert=lambda _: False),
    ],
}
# fmt: on

FLAGS = {flag.key: flag for group in GROUPS.values() for flag in group}
