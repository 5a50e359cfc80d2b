"""Finds and opens models by name. This is the entry point, so it imports heavy modules only on use."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from agentcli.config.providers import Api
from agentcli.core.errors import UsageError, how_to_install
from agentcli.core.messages import Json
from agentcli.providers.clouds import BEDROCK_KEY
from agentcli.providers.endpoint import (
    BASE_URL_KEY,
    KNOWN_PROVIDERS,
    Providers,
    is_cloud,
    key_source,
    resolve,
    resolve_provider,
)
from agentcli.providers.model import Model
from agentcli.providers.vendors import DEFAULT_LOCAL_SOURCE, LOCAL, VENDORS, env

# Each of these modules is a `wire.ProtocolModule`.
_PROTOCOLS: dict[Api, str] = {
    "openai-chat": "chat_completions",
    "openai-responses": "responses",
    "anthropic": "anthropic",
    "gemini": "gemini",
}


def open_model(
    name: str,
    providers: Providers,
    *,
    base_url: str | None = None,
    fallbacks: Sequence[str] = (),
    defer_key_command: bool = False,
) -> Model:
    """Opens the model PROVIDER/NAME, or with `base_url` the model that this server calls `name`.

    It blocks while the provider's `api_key_command` runs, unless that is deferred to the first request.
    """
    model: Model
    if base_url is None and is_embedded(name, providers):
        from agentcli.providers.local.model import LocalModel

        model = LocalModel(name.partition("/")[2])
    else:
        from agentcli.providers.remote import RemoteModel

        endpoint = resolve(name, providers, base_url)
        if not (defer_key_command and endpoint.key.needs_command):
            endpoint.load_key()
        model = RemoteModel(endpoint, import_module(f"agentcli.providers.{_PROTOCOLS[endpoint.api]}"))
    return _with_fallbacks(model, fallbacks, providers, base_url) if fallbacks else model


async def embed(name: str, texts: Sequence[str], providers: Providers) -> list[list[float]]:
    """Returns one vector for each text, in order, from the embedding model PROVIDER/NAME."""
    from agentcli.providers import queries

    if is_embedded(name, providers):
        raise UsageError(f"{name}: the embedded model only chats; name a provider's embedding model")
    return await queries.embed(resolve(name, providers), texts)


async def list_models(provider: str | None, providers: Providers, base_url: str | None = None) -> list[Json]:
    """Asks a provider, or the server at `base_url`, which models it offers."""
    from agentcli.providers import queries

    if provider == LOCAL and LOCAL not in providers:
        return [queries.model_entry(LOCAL, DEFAULT_LOCAL_SOURCE, 8192)]
    return await queries.list_models(resolve_provider(provider, providers, base_url))


def configured_providers(providers: Providers) -> list[str]:
    """Returns the providers to ask for models: those that the config or the environment names."""
    names = [name for name in providers if not is_cloud(name, providers)]
    for name, vendor in VENDORS.items():
        variables = [*vendor.key_variables, vendor.url_variable, vendor.host_variable]
        if vendor.base_url and name not in providers and any(map(env, variables)):
            names.append(name)
    return names


def check_model(name: str, providers: Providers) -> list[str]:
    """Validates a model name. Raises if it is wrong; returns warnings for a missing key or package."""
    if is_embedded(name, providers):
        if find_spec("mistralrs"):
            return []
        return [f"{name} needs the [local] extra: {how_to_install('local')}"]
    problem = resolve(name, providers).missing_key
    return [problem] if problem else []


def default_model(providers: Providers) -> str:
    """Returns the model to use when an agent names none."""
    variables = []
    for name, vendor in VENDORS.items():
        if vendor.default_model:
            if (key := key_source(name, providers, vendor)).available:
                return f"{name}/{vendor.default_model}"
            variables.append(str(key.variable))
    if LOCAL not in providers and find_spec("mistralrs"):
        return f"{LOCAL}/{DEFAULT_LOCAL_SOURCE}"
    raise UsageError(
        "no model is chosen. Do one of these:\n"
        "  - pass -m PROVIDER/NAME (such as -m ollama/qwen3), or set AGENTCLI_MODEL to that\n"
        f"  - set a vendor's key: {', '.join(variables)}\n"
        f"  - try a small embedded model, with no key: {how_to_install('local')}"
    )


def key_variables(providers: Providers) -> set[str]:
    """Returns every environment variable that may hold a provider's key."""
    names = [config.api_key_env for config in providers.values()]
    names += [variable for vendor in VENDORS.values() for variable in vendor.key_variables]
    return {BASE_URL_KEY, BEDROCK_KEY, *filter(None, names)}


def has_other_provider(name: str, home: str, providers: Providers) -> bool:
    """Whether `name` belongs to a known provider other than `home`'s. If so, it must not get that URL or headers."""
    return name.partition("/")[0] in {*providers, *KNOWN_PROVIDERS} - {home.partition("/")[0]}


def full_name(name: str, base_url: str | None, providers: Providers) -> str | None:
    """Returns a model's name as answers record it, or None if no provider here has it."""
    if base_url is None and is_embedded(name, providers):
        return name
    try:
        return resolve(name, providers, base_url).name
    except UsageError:
        return None


def address_in_environment(name: str, providers: Providers) -> str | None:
    """Returns the server to which a variable such as OPENAI_BASE_URL sends a vendor's model."""
    provider = name.partition("/")[0]
    vendor, config = VENDORS.get(provider), providers.get(provider)
    return (env(vendor.url_variable) or None) if vendor and not (config and config.base_url) else None


def is_embedded(name: str, providers: Providers) -> bool:
    return name.partition("/")[0] == LOCAL and LOCAL not in providers


def _with_fallbacks(first: Model, names: Sequence[str], providers: Providers, base_url: str | None) -> Model:
    """Adds fallbacks. A wrong name fails now, not during an outage; a missing key or package only warns."""
    from agentcli.providers.fallback import FallbackModel

    models, unusable = [first], []
    for name in names:
        url = None if has_other_provider(name, first.name, providers) else base_url
        try:
            if url is None and (missing := check_model(name, providers)):
                unusable += missing
            else:
                models.append(open_model(name, providers, base_url=url, defer_key_command=True))
        except UsageError as error:
            raise UsageError(f"fallback_models: {error}") from None
    return FallbackModel(list({model.name: model for model in models}.values()), unusable)
