"""Resolves a model's name to the URL of its requests, and to the API key that may be sent there."""

import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlencode, urlsplit

from agentcli.config.providers import Api, ProviderConfig
from agentcli.core.errors import NoKey, UsageError, unknown
from agentcli.providers.clouds import CLOUDS
from agentcli.providers.quirks import Quirks, for_model
from agentcli.providers.vendors import ANTHROPIC_TOKEN, LOCAL, VENDORS, Vendor, env
from agentcli.workspace.workspace import trusted_folders, writable_projects

Providers = Mapping[str, ProviderConfig]

KNOWN_PROVIDERS = (*VENDORS, *CLOUDS, LOCAL)
BASE_URL_KEY = "AGENTCLI_API_KEY"  # the only key that is sent to a --base-url on another host
_CUSTOM = "custom"
_ANTHROPIC_VERSION = "2023-06-01"  # compatible servers know it, and it is the last with sampling settings
_PORTS = {"http": 80, "https": 443}
_KEY_COMMAND_TIMEOUT = 120  # long enough to type a passphrase
_command_keys: dict[tuple[str, ...], str] = {}  # cached because a key command may prompt the user
_key_command_lock = threading.Lock()  # so that two commands never prompt at once


class KeySource(NamedTuple):
    """Where an API key comes from: an environment variable, or else a password manager's command."""

    provider: str
    variable: str | None
    command: tuple[str, ...] = ()
    required: bool = False
    is_built_in: bool = False  # the command is the vendor's own, and not from the config

    @property
    def value(self) -> str:
        """The key, or "" if there is none or its command has not run yet."""
        return env(self.variable) or _command_keys.get(self.command, "")

    @property
    def available(self) -> bool:
        return bool(self.value or self.command)

    @property
    def needs_command(self) -> bool:
        return bool(self.command) and not self.value

    @property
    def command_setting(self) -> str:
        return f"providers.{self.provider}.api_key_command"

    @property
    def origin(self) -> str:
        """Says where the key is, after the words "the key"."""
        if env(self.variable):
            return f"in {self.variable}"
        return f"from {self._built_in_command if self.is_built_in else self.command_setting}"

    @property
    def _built_in_command(self) -> str:
        return f"`{' '.join([Path(self.command[0]).name, *self.command[1:]])}`"

    def load(self) -> None:
        """Runs the key command if needed, and validates the key. Blocks while the command prompts the user."""
        if self.needs_command:
            with _key_command_lock:
                _command_keys[self.command] = self.value or self._run_command()
        _check_key(self.value, self.variable)

    def renew(self, refused: str) -> bool:
        """Runs the key command again, since tokens expire. Returns whether there is now another key."""
        if self.command and not env(self.variable):
            with _key_command_lock:
                if self.value == refused:  # otherwise another request has just renewed it
                    _command_keys[self.command] = self._run_command()
        return self.value != refused

    def _run_command(self) -> str:
        from subprocess import DEVNULL, PIPE, TimeoutExpired, run

        # Errors name only the program, because its arguments and its output may hold the key.
        program = self._built_in_command if self.is_built_in else f"{self.command_setting}: {self.command[0]}"
        # A sandboxed command may have put a program of that name in the project's .venv/bin.
        folders = os.get_exec_path()
        path = os.pathsep.join([*trusted_folders(folders, writable_projects(Path("/"))), *folders])
        environment = os.environ | {"PATH": path}
        try:
            done = run(
                self.command, env=environment, stdin=DEVNULL, stdout=PIPE, timeout=_KEY_COMMAND_TIMEOUT
            )
        except TimeoutExpired:
            raise NoKey(f"{program} gave no key in {_KEY_COMMAND_TIMEOUT}s; unlock it first") from None
        except (OSError, ValueError) as error:
            raise NoKey(f"{program} cannot be run: {getattr(error, 'strerror', error)}") from None
        # As with `pass`, the secret is the first line, and notes may follow.
        key = done.stdout.decode("utf-8-sig", "replace").strip().partition("\n")[0].strip()
        if done.returncode or not key:
            outcome = f"exited with {done.returncode}" if done.returncode else "printed nothing"
            raise NoKey(f"{program} {outcome}; check that it prints the key when run by hand")
        _check_key(key, f"what {self.command_setting} printed")
        return key


def _check_key(key: str, source: str | None) -> None:
    if not (key.isascii() and key.isprintable()):
        raise NoKey(f"{source} holds characters that no key has; copy the key again")


@dataclass(frozen=True, repr=False)  # a repr would show keys in the headers
class Endpoint:
    """Where one model is reached, and how."""

    provider: str
    model: str
    api: Api
    base_url: SplitResult
    key: KeySource
    quirks: Quirks
    config: ProviderConfig
    headers: Mapping[str, str]  # those of the user's headers that may go to this address

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.model}" if self.model else self.provider

    @property
    def missing_key(self) -> str | None:
        """The error message, if a key is required and there is none."""
        if self.key.available or not self.key.required:
            return None
        if self.key.variable:
            return f"{self.name} needs a key: set {self.key.variable}"
        login = "install gcloud and run `gcloud auth application-default login`"
        return f"{self.name} needs a token: {login}, or set {self.key.command_setting}"

    def load_key(self) -> None:
        if self.missing_key:
            raise NoKey(self.missing_key)
        self.key.load()

    def url(self, path: str, **query: str) -> str:
        """Builds the URL for `path`. The base URL may already end in that path, or lack its version."""
        base = self.base_url.path.rstrip("/").removesuffix(path)
        if self.api == "anthropic":
            base = base if self.quirks.is_vertex else base.removesuffix("/v1") + "/v1"
        elif self.api == "gemini":
            base = base or "/v1beta"
        elif self.config.api_version:
            query["api-version"] = self.config.api_version
        queries = "&".join(filter(None, [self.base_url.query, urlencode(query)]))
        return self.base_url._replace(path=base + path, query=queries).geturl()

    def all_headers(self) -> dict[str, str]:
        headers = {}
        if self.api == "anthropic":
            headers["anthropic-version"] = self.config.api_version or _ANTHROPIC_VERSION
        if key := self.key.value:
            name = self.quirks.key_header.lower()
            headers[name] = f"Bearer {key}" if name == "authorization" else key
        return headers | {name.lower(): value for name, value in self.headers.items()}

    @property
    def address(self) -> str:
        """The base URL without the parts that can hold a secret."""
        url = self.base_url
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def resolve(name: str, providers: Providers, base_url: str | None = None) -> Endpoint:
    provider, _, model = name.partition("/")
    # A gateway at --base-url may have a model of its own that is called `bedrock/…`.
    known = provider in providers or provider in VENDORS or (provider in CLOUDS and base_url is None)
    if known and model.strip():
        return _build_endpoint(provider, model, providers, base_url)
    if known and (base_url is None or "/" in name):
        raise UsageError(f"model {name!r} names only a provider; write {provider}/NAME")
    if base_url is not None and name.strip():
        return _build_endpoint(_vendor_at(_parse_url(base_url, "--base-url")), name, providers, base_url)
    if model:
        raise UsageError(f"model {name!r}: {unknown('provider', provider, {*providers, *KNOWN_PROVIDERS})}")
    raise UsageError(
        f"model {name!r} should be PROVIDER/NAME, such as openai/{VENDORS['openai'].default_model};"
        " or give its server with --base-url"
    )


def resolve_provider(provider: str | None, providers: Providers, base_url: str | None = None) -> Endpoint:
    """Returns an endpoint for requests that name no model, such as listing the models."""
    if provider is None:
        provider = _vendor_at(_parse_url(base_url or "", "--base-url"))
    elif is_cloud(provider, providers):
        raise UsageError(
            f"the models of {provider} cannot be listed; its console shows those that you may use"
        )
    elif provider not in providers and provider not in VENDORS:
        raise UsageError(unknown("provider", provider, {*providers, *KNOWN_PROVIDERS}))
    return _build_endpoint(provider, "", providers, base_url)


def is_cloud(provider: str, providers: Providers) -> bool:
    """A table with a `base_url` is a provider of the user's own, also if it has a cloud's name."""
    return provider in CLOUDS and not (provider in providers and providers[provider].base_url)


def key_source(provider: str, providers: Providers, vendor: Vendor) -> KeySource:
    """Returns where a provider's key comes from. The config overrides the vendor's default variable."""
    config = providers.get(provider)
    if config and (config.api_key_env or config.api_key_command):
        return KeySource(provider, config.api_key_env, tuple(config.api_key_command or ()), required=True)
    variable = next(filter(env, vendor.key_variables), next(iter(vendor.key_variables), None))
    return KeySource(provider, variable, vendor.key_command, is_built_in=bool(vendor.key_command))


def _build_endpoint(provider: str, model: str, providers: Providers, base_url: str | None) -> Endpoint:
    config = providers.get(provider) or ProviderConfig.model_construct()
    in_cloud = is_cloud(provider, providers)
    if in_cloud:
        vendor = CLOUDS[provider](model, config)
    elif config.region or config.project:
        raise UsageError(
            f"providers.{provider}: region and project are for bedrock and vertex, with no base_url"
        )
    else:
        vendor = VENDORS.get(provider, Vendor("", key_required=False))
    if config.quirks is not None and config.quirks not in VENDORS:
        raise UsageError(f"providers.{provider}.quirks: {unknown('vendor', config.quirks, VENDORS)}")
    provider_url = _provider_url(provider, config, vendor)
    url = provider_url if base_url is None else _parse_url(base_url, "--base-url")
    if url is None:
        raise UsageError(f'providers.{provider} needs a base_url, such as "{vendor.example_url}"')
    at_vendor = _vendor_at(url) == provider or (in_cloud and base_url is None)
    other_origin = provider_url is None or _origin(provider_url) != _origin(url)

    key = key_source(provider, providers, vendor)
    if at_vendor and vendor.key_required:  # a proxy for the vendor, such as a gateway, may need no key
        key = key._replace(required=True)
    if base_url is not None and (other_origin or (not key.available and os.environ.get(BASE_URL_KEY))):
        key = KeySource(provider, BASE_URL_KEY)

    is_own_server = at_vendor or (config.base_url is not None and not other_origin)
    api = config.api or (vendor.api if is_own_server else vendor.proxy_api or vendor.api)
    if not config.api and vendor.chat_paths and re.search(vendor.chat_paths, url.path):
        api = "openai-chat"
    quirks = for_model(VENDORS[config.quirks].quirks if config.quirks else vendor.quirks, api, model)
    key_header = (
        "authorization" if key.variable == ANTHROPIC_TOKEN else vendor.key_header or quirks.key_header
    )
    return Endpoint(
        provider=provider,
        model=model,
        api=api,
        base_url=url,
        key=key,
        quirks=quirks._replace(key_header=config.api_key_header or key_header),
        config=config,
        headers={} if other_origin else config.headers,  # they may hold a key too
    )


def _provider_url(provider: str, config: ProviderConfig, vendor: Vendor) -> SplitResult | None:
    """Returns the provider's base URL, from the config, the environment or the vendor table."""
    if config.base_url is not None:
        return _parse_url(config.base_url, f"providers.{provider}.base_url")
    if vendor.url_variable and (text := env(vendor.url_variable)):
        return _parse_url(text, vendor.url_variable)
    if not vendor.base_url:
        return None
    default = _parse_url(vendor.base_url, f"the address of {provider}")
    if vendor.host_variable and (text := env(vendor.host_variable)):
        if "://" in text:
            url = _parse_url(text, vendor.host_variable)
        else:
            host = f"{default.hostname}{text}" if text.startswith(":") else text
            url = _parse_url(f"http://{host}", vendor.host_variable)
            url = url if url.port else url._replace(netloc=f"{url.netloc}:{default.port}")
        return url._replace(path=url.path.rstrip("/").removesuffix(default.path) + default.path)
    return default


def _parse_url(text: str, source: str) -> SplitResult:
    text = text.strip()
    try:
        url = urlsplit(text)
        if url.scheme in _PORTS and url.hostname and url.port != 0 and text.isprintable() and " " not in text:
            return url
    except ValueError:
        pass
    raise UsageError(f"{source} should be an http:// or https:// URL, such as http://127.0.0.1:8080/v1")


def _origin(url: SplitResult) -> tuple[str, str | None, int | None]:
    return url.scheme, url.hostname, url.port or _PORTS[url.scheme]


def _vendor_at(url: SplitResult) -> str:
    """Returns the hosted vendor at this address. Local ports are ignored: anything may listen there."""
    for name, vendor in VENDORS.items():
        if vendor.key_required and vendor.base_url and _origin(urlsplit(vendor.base_url)) == _origin(url):
            return name
    return _CUSTOM
