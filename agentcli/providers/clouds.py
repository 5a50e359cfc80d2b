"""Bedrock and Vertex AI, where the address and the protocol depend on the model, the region and the project."""

import re
from collections.abc import Callable
from pathlib import Path

from agentcli.config.providers import ProviderConfig
from agentcli.core.errors import UsageError
from agentcli.providers.quirks import Quirks
from agentcli.providers.vendors import Vendor, env
from agentcli.workspace.workspace import find_program, writable_projects

BEDROCK_KEY = "AWS_BEARER_TOKEN_BEDROCK"
_GCLOUD_ARGUMENTS = ("auth", "application-default", "print-access-token")


def _bedrock(model: str, config: ProviderConfig) -> Vendor:
    if not (name := re.fullmatch(r"([a-z-]+\.)?(anthropic\.claude|openai\.gpt-\d).*", model)):
        raise UsageError(
            "on Bedrock, name a Claude or GPT model by its id, such as bedrock/global.anthropic.claude-sonnet-5-6"
            " or bedrock/openai.gpt-6.2-sol"
        )
    # An inference profile, such as `us.anthropic.…`, is served by bedrock-runtime, and a bare id by bedrock-mantle.
    is_profile, is_claude = bool(name[1]), name[2] == "anthropic.claude"
    variable, path = "AWS_BEDROCK_BASE_URL", ""
    if is_claude and is_profile:
        variable, path = "ANTHROPIC_BEDROCK_BASE_URL", "/anthropic"
    elif is_claude:
        variable = "ANTHROPIC_BEDROCK_MANTLE_BASE_URL"
    if not (url := _address_in(variable, path)):
        region = _setting("bedrock", "region", config.region, "AWS_REGION", "AWS_DEFAULT_REGION")
        host = f"bedrock-runtime.{region}.amazonaws.com" if is_profile else f"bedrock-mantle.{region}.api.aws"
        url = f"https://{host}/{'anthropic' if is_claude else 'openai'}/v1"
    claude = Quirks(automatic_caching=False, schemas="never")
    return Vendor(
        url,
        (BEDROCK_KEY,),
        quirks=claude if is_claude else Quirks(takes_cache_key=True),
        api="anthropic" if is_claude else "openai-responses",
        key_header="authorization",
    )


def _vertex(model: str, config: ProviderConfig) -> Vendor:
    if not model.startswith(("claude", "gemini")):
        raise UsageError(
            "on Vertex AI, name a Gemini or Claude model, such as vertex/gemini-3.8-flash or vertex/claude-sonnet-5-6"
        )
    is_claude = model.startswith("claude")
    order = 1 if is_claude else -1  # the variables of the model's own SDK come first
    projects = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")[::order]
    regions = ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")[::order]
    project = _setting("vertex", "project", config.project, *projects)
    region = _setting("vertex", "region", config.region, *regions, default="global")
    host = f"aiplatform.{region}.rep" if region in ("us", "eu") else f"{region}-aiplatform"
    origin = f"https://{host.removeprefix('global-')}.googleapis.com"
    if is_claude:
        root = _address_in("ANTHROPIC_VERTEX_BASE_URL") or f"{origin}/v1"
    else:
        root = f"{_address_in('GOOGLE_VERTEX_BASE_URL') or origin}/v1beta1"
    gcloud = find_program("gcloud", writable_projects(Path("/")))
    return Vendor(
        f"{root}/projects/{project}/locations/{region}/publishers/{'anthropic' if is_claude else 'google'}",
        quirks=Quirks(automatic_caching=False, is_vertex=True),
        api="anthropic" if is_claude else "gemini",
        key_header="authorization",
        key_command=(gcloud, *_GCLOUD_ARGUMENTS) if gcloud else (),
    )


def _address_in(variable: str, path: str = "") -> str:
    if not (url := env(variable)):
        return ""
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{variable} should be an http:// or https:// URL")
    return url.rstrip("/") + path


def _setting(provider: str, key: str, configured: str | None, *variables: str, default: str = "") -> str:
    """Returns a region or a project. It becomes part of the address to which a key is sent, so it is checked."""
    in_config = f"providers.{provider}.{key}"
    sources = {in_config: configured, **{name: env(name) for name in variables}}
    for source, value in sources.items():
        if value and re.fullmatch(r"[a-z0-9-]+" if key == "region" else r"[a-z0-9][a-z0-9.:-]*", value):
            return value
        if value:
            raise UsageError(
                f"{source} is not the id of a {key}, which has small letters, digits and hyphens"
            )
    if not default:
        raise UsageError(f"{provider} needs a {key}: set {variables[0]}, or {in_config} in the config")
    return default


CLOUDS: dict[str, Callable[[str, ProviderConfig], Vendor]] = {"bedrock": _bedrock, "vertex": _vertex}
