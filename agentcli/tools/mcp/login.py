"""The OAuth login to one MCP server. The SDK runs the flow and refreshes tokens, safely across processes."""

import os
import shlex
import shutil
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from mcp.client import oauth

from agentcli.config.mcp import McpConfig
from agentcli.config.paths import config_path, data_directory
from agentcli.core.errors import AgentError, LoginRequired, UsageError
from agentcli.core.files import file_name, make_directory, with_fix
from agentcli.core.messages import encode
from agentcli.tools.mcp.http_client import http_client

_REDIRECT_URI = "http://127.0.0.1:8765/callback"  # suggested for a client that is registered by hand


class Login:
    def __init__(self, name: str, config: McpConfig, config_file: Path) -> None:
        """`config` has its variables filled in. Tokens belong to a name and a URL, and go to no other."""
        assert config.url
        self._name = name
        self._url = config.url
        self._options = config.oauth
        self._config_file = config_file
        self.folder = (
            data_directory() / "mcp" / f"{file_name(name)}-{sha256(encode(config.url)).hexdigest()[:12]}"
        )

    @property
    def is_stored(self) -> bool:
        return self.folder.exists()

    def auth(self) -> oauth.UserAuth:
        """Returns what adds the token to requests. It has no way to ask anybody, so it never opens a browser."""
        store = oauth.FileOAuthStore(self.folder, encryption_key=None)
        try:
            app = oauth.OAuthApp(
                "agentcli",
                store=store,
                client_metadata_url=self._options.client_metadata_url,
                server_settings={self._url: self._settings()},
                http_client_factory=http_client,
            )
        except ValueError as error:
            raise UsageError(f"mcp.{self._name}.oauth: {error}") from None
        return app.auth(self._url, user_id="local")

    async def log_in(self) -> None:
        """Prints an address on stderr, opens it in a browser, and waits up to five minutes for the user."""
        auth, is_first = self.auth(), not self.is_stored
        make_directory(self.folder)
        try:
            await oauth.authorize_in_browser(auth)
        except BaseException as error:
            if is_first:
                shutil.rmtree(self.folder, ignore_errors=True)
            if isinstance(error, oauth.OAuthError):
                raise self.explain(error) from None
            raise

    async def log_out(self) -> bool:
        """Deletes the tokens. Returns whether the authorisation server has revoked them too."""
        try:
            with suppress(oauth.OAuthError, UsageError):  # a damaged store is deleted all the same
                return await self.auth().delete_tokens()
            return False
        finally:
            self._delete()

    def required(self, why: str = "needs a login") -> LoginRequired:
        return LoginRequired(f"MCP server {self._name} {why}; run: {self._command('login')}")

    def explain(self, error: oauth.OAuthError) -> AgentError:
        """Turns one of the SDK's errors into one that says what to do."""
        name, problem = self._name, str(error)
        if isinstance(error, oauth.AuthorizationRequiredError):
            if not (error.challenge and error.challenge.insufficient_scope):
                return self.required("needs a new login")
            scopes = " ".join(error.challenge.scopes)[:500]
            return self.required(f"needs more scopes ({scopes}), which go in mcp.{name}.oauth.scopes")
        if isinstance(error, oauth.PreRegistrationRequiredError):
            redirect_uri = self._options.redirect_uri or _REDIRECT_URI
            return UsageError(
                f"mcp.{name}: {error.issuer} does not let a client register itself. Register one there with the "
                f"redirect URI {redirect_uri}, and give its issuer, client_id, redirect_uri and any "
                f"client_secret_env under [mcp.{name}.oauth]. Or give client_metadata_url there, if it takes one"
            )
        if error.reason == "store_failed":
            problem = f"{self.folder}: {error.__cause__}; if it is damaged, run: {self._command('logout')}"
        elif error.description:
            problem += f" ({error.description[:500]})"
        return AgentError(f"the login to MCP server {name} failed: {problem}")

    def _delete(self) -> None:
        try:
            shutil.rmtree(self.folder)
        except OSError as error:
            raise with_fix(error, self.folder) from None

    def _command(self, verb: str) -> str:
        config = [] if self._config_file == config_path() else ["--config", str(self._config_file)]
        return shlex.join(["agentcli", "mcp", verb, self._name, *config])

    def _settings(self) -> oauth.ServerSettings:
        options, client = self._options, None
        if options.issuer and options.client_id:
            secret = options.client_secret_env and required_variable(self._name, options.client_secret_env)
            client = oauth.RegisteredClient(
                issuer=options.issuer, client_id=options.client_id, client_secret=secret
            )
        return oauth.ServerSettings(
            client=client,
            issuer=options.issuer,
            scopes=options.scopes,
            redirect_uri=options.redirect_uri,
            allow_fixed_redirect_uri=bool(options.redirect_uri),
        )


def required_variable(server: str, variable: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise UsageError(f"mcp.{server}: set the environment variable {variable}")
