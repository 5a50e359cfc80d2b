"""How servers and models depart from their protocol, as data."""

import math
import re
from typing import Any, Literal, NamedTuple

from agentcli.config.providers import Api


class Quirks(NamedTuple):
    """The defaults suit most servers that call themselves OpenAI-compatible."""

    key_header: str = "authorization"
    is_vertex: bool = False  # Claude is named in the URL, and the version of its protocol in the body

    # Settings
    max_tokens_field: str = "max_tokens"
    seed_field: str = "seed"
    top_k: bool = True
    ask_for_usage: bool = True  # false where usage is always sent and `stream_options` is rejected
    sampling: Literal["always", "without reasoning", "never"] = "always"  # temperature, top_p and so on
    temperature_with_top_p: bool = True

    # Reasoning
    reasons_by_default: bool = False
    efforts: tuple[str, ...] = ()  # the only levels that the protocol has words for, if it lacks some
    thinking_budget: bool = False  # takes a number of tokens, and not a level
    thinking_off: str | None = "disabled"  # the Anthropic `thinking.type` that turns it off, if there is one
    think_tags: bool = False  # may write its reasoning into the answer, as <think>…</think>
    reasoning_field: str | None = None  # the Chat Completions field in which reasoning must be sent back
    binds_reasoning: bool = False  # a reasoning signature covers everything that was sent before it
    signs_calls: bool = False  # refuses a step whose first call has no signature

    # Tools, schemas and files
    forced_tool_choice: bool = True
    named_tool_choice: bool = True
    none_tool_choice: bool = True
    schemas: Literal["always", "without tools", "never"] = "always"
    pdf_part: Literal["file", "document_url"] | None = "file"
    max_image_bytes: float = math.inf
    takes_gifs: bool = True
    files_in_results: bool = True  # otherwise a tool's images follow its result, as a user message

    # Search and caching
    search_tool: str | None = None  # the type of the provider's search tool, where it is not the protocol's
    search_with_tools: bool = True
    forwards_cache_control: bool = False  # a gateway that passes it on to Claude
    automatic_caching: bool = True  # otherwise Claude needs a breakpoint on the last block itself
    takes_cache_key: bool = False  # `prompt_cache_key`, which leads a thread's requests to one cache
    needs_cache_control: bool = False  # nothing is cached unless the request asks for it

    # History
    call_id_pattern: str = r"[\w-]{1,40}"
    user_first: bool = False
    user_after_tool: bool = True  # whether a user message may directly follow a tool's result
    system_anywhere: bool = True
    truncates_prompts: bool = False  # Ollama drops the start of a long prompt instead of refusing it


_OPENAI: tuple[Api, ...] = ("openai-chat", "openai-responses")
_CHAT: tuple[Api, ...] = ("openai-chat",)
_CLAUDE: tuple[Api, ...] = ("anthropic",)
_GEMINI: tuple[Api, ...] = ("gemini",)
_STRICT_ROLES = {"user_first": True, "system_anywhere": False}

# Each row has protocols, a pattern for the model's name, and the quirks to set. Later rows win.
_FAMILIES: list[tuple[tuple[Api, ...], str, dict[str, Any]]] = [
    (_OPENAI, r"^(o\d|gpt-[5-9])", {"sampling": "without reasoning", "max_tokens_field": "max_completion_tokens"}),
    (_OPENAI, r"^(o\d|gpt-5(?!\.[1-4]|-chat)|gpt-[6-9])", {"reasons_by_default": True}),
    (_CHAT, "", {"files_in_results": False}),
    (_CHAT, r"qwen|qwq|deepseek|minimax|glm|kimi|nemotron|think|reason", {"think_tags": True}),
    (_CHAT, r"^(models/)?gemini-[3-9]", {"signs_calls": True}),
    (_OPENAI, r"claude|anthropic/", {"needs_cache_control": True}),
    (_CLAUDE, "", {"efforts": ("none", "low", "medium", "high", "xhigh", "max")}),
    (_CLAUDE, "", {"key_header": "x-api-key", "binds_reasoning": True} | _STRICT_ROLES),
    (_CLAUDE, r"claude", {"max_image_bytes": 7.5 * 2**20}),  # 10 MiB as base64
    (_CLAUDE, r"claude-\w+-4", {"temperature_with_top_p": False}),
    (_CLAUDE, r"claude-(3|\w+-4(-[0-5]|$))", {"thinking_budget": True, "efforts": ()}),
    (_CLAUDE, r"claude-(3|\w+-4(-[0-4]|$))", {"schemas": "never"}),
    (_CLAUDE, r"claude-[a-z]+-(4-[7-9]|[5-9])", {"sampling": "never"}),
    (_CLAUDE, r"claude-(fable|mythos|[a-z]+-(5-[5-9]|[6-9]))", {"reasons_by_default": True}),
    (_CLAUDE, r"claude-(fable|mythos|opus-5-[5-9])", {"forced_tool_choice": False, "thinking_off": None}),
    (_CLAUDE, r"claude-sonnet-5-[5-9]", {"forced_tool_choice": False, "thinking_off": "between_tools"}),
    (_GEMINI, "", {"key_header": "x-goog-api-key", "user_after_tool": False, "signs_calls": True} | _STRICT_ROLES),
    (_GEMINI, "", {"takes_gifs": False, "efforts": ("minimal", "low", "medium", "high", "xhigh")}),
    (_GEMINI, r"gemini-[12]", {"thinking_budget": True, "signs_calls": False, "schemas": "without tools"}),
    (_GEMINI, r"gemini-[12]", {"files_in_results": False, "search_with_tools": False, "efforts": ()}),
]  # fmt: skip


def for_model(quirks: Quirks, api: Api, model: str) -> Quirks:
    """Applies the quirks of the protocol and of the model's family on top of a vendor's."""
    name = re.sub(
        r"^([a-z-]+\.)?(anthropic|openai)\.|@.*", "", model.lower()
    )  # as Bedrock and Vertex write it
    for apis, pattern, changes in _FAMILIES:
        if api in apis and re.search(pattern, name):
            quirks = quirks._replace(**changes)
    return quirks
