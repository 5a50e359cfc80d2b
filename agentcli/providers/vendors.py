"""The providers that need no config, and how each departs from its protocol."""

import os
from typing import NamedTuple

from agentcli.config.providers import Api
from agentcli.providers.quirks import Quirks

LOCAL = "local"  # the embedded model's provider name, unless the config defines a provider of that name
ANTHROPIC_TOKEN = "ANTHROPIC_AUTH_TOKEN"  # for a gateway, which takes it as a Bearer
DEFAULT_LOCAL_SOURCE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Vendor(NamedTuple):
    base_url: str
    key_variables: tuple[str, ...] = ()
    default_model: str | None = None
    quirks: Quirks = Quirks()
    api: Api = "openai-chat"
    proxy_api: Api | None = None  # used when --base-url or the environment points at another server
    chat_paths: str | None = None  # a pattern for the base URLs that serve only Chat Completions
    key_required: bool = True
    url_variable: str | None = None  # holds a whole base URL
    host_variable: str | None = None  # holds HOST[:PORT], with or without a scheme
    key_header: str | None = None  # in place of the protocol's own
    key_command: tuple[str, ...] = ()  # prints a short-lived token
    example_url: str = "http://127.0.0.1:8080/v1"  # shown in errors, for a vendor with no fixed address


def env(variable: str | None) -> str:
    """Returns an environment variable without surrounding whitespace, or "" if it is unset."""
    return os.environ.get(variable, "").strip() if variable else ""


_OPENAI = Quirks(max_tokens_field="max_completion_tokens", top_k=False, takes_cache_key=True)
# Open models use a chat template, and a grammar that constrains the answer also prevents tool calls.
_OPEN_MODELS = Quirks(
    think_tags=True, schemas="without tools", pdf_part=None, user_first=True, system_anywhere=False
)

# When no model is named, the default model of the first vendor with a key is used.
VENDORS = {
    "openai": Vendor(
        "https://api.openai.com/v1",
        ("OPENAI_API_KEY",),
        "gpt-6.2-sol",
        _OPENAI,
        api="openai-responses",
        proxy_api="openai-chat",
        url_variable="OPENAI_BASE_URL",
    ),
    "anthropic": Vendor(
        "https://api.anthropic.com/v1",
        ("ANTHROPIC_API_KEY", ANTHROPIC_TOKEN),
        "claude-sonnet-5-6",
        api="anthropic",
        url_variable="ANTHROPIC_BASE_URL",
    ),
    "google": Vendor(
        "https://generativelanguage.googleapis.com/v1beta",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        "gemini-3.8-flash",
        api="gemini",
        url_variable="GOOGLE_GEMINI_BASE_URL",
    ),
    "openrouter": Vendor(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        "openrouter/auto-code",
        Quirks(search_tool="openrouter:web_search", forwards_cache_control=True, takes_cache_key=True),
    ),
    "groq": Vendor(
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        "openai/gpt-oss-120b",
        _OPEN_MODELS._replace(max_tokens_field="max_completion_tokens", top_k=False),
    ),
    "deepseek": Vendor(
        "https://api.deepseek.com/v1",
        ("DEEPSEEK_API_KEY",),
        "deepseek-flash",
        Quirks(
            top_k=False,
            reasoning_field="reasoning_content",
            forced_tool_choice=False,
            schemas="never",
            pdf_part=None,
        ),
    ),
    "mistral": Vendor(
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        "mistral-medium-latest",
        _OPEN_MODELS._replace(
            seed_field="random_seed",
            top_k=False,
            ask_for_usage=False,
            pdf_part="document_url",
            call_id_pattern=r"[a-zA-Z0-9]{9}",
            user_after_tool=False,
            takes_cache_key=True,
        ),
    ),
    "xai": Vendor(
        "https://api.x.ai/v1", ("XAI_API_KEY",), "grok-4.7", Quirks(top_k=False, takes_cache_key=True)
    ),
    "together": Vendor("https://api.together.xyz/v1", ("TOGETHER_API_KEY",), "zai-org/GLM-5.3", _OPEN_MODELS),
    "azure": Vendor(
        "",
        ("AZURE_OPENAI_API_KEY",),
        quirks=_OPENAI._replace(key_header="api-key"),
        api="openai-responses",
        chat_paths=r"/deployments/|/(chat/completions|models)/?$",
        example_url="https://RESOURCE.openai.azure.com/openai/v1",
    ),
    "ollama": Vendor(
        "http://127.0.0.1:11434/v1",
        quirks=_OPEN_MODELS._replace(
            top_k=False,
            reasoning_field="reasoning",
            forced_tool_choice=False,
            none_tool_choice=False,
            truncates_prompts=True,
        ),
        key_required=False,
        host_variable="OLLAMA_HOST",
    ),
    "llamacpp": Vendor(
        "http://127.0.0.1:8080/v1",
        ("LLAMA_API_KEY",),
        quirks=_OPEN_MODELS._replace(named_tool_choice=False, reasoning_field="reasoning_content"),
        key_required=False,
    ),
    "lmstudio": Vendor(
        "http://127.0.0.1:1234/v1",
        ("LM_API_TOKEN",),
        quirks=_OPEN_MODELS._replace(named_tool_choice=False),
        key_required=False,
    ),
    "vllm": Vendor("http://127.0.0.1:8000/v1", ("VLLM_API_KEY",), quirks=_OPEN_MODELS, key_required=False),
}
