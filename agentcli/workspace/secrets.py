"""What counts as a secret: the usual places of keys, the names of secret files, variables and settings."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from agentcli.core.files import entered

_MAX_CONFIG = 1 << 22
_IN_HOME = """
    .ssh .gnupg .aws .azure .kube .docker .oci .password-store .pki .netrc .git-credentials .pgpass .my.cnf
    .npmrc .pypirc .vault-token .terraformrc .terraform.d/credentials.tfrc.json .s3cfg .boto
    .cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml .gradle/gradle.properties
    .m2/settings-security.xml .ivy2/.credentials .sbt/.credentials .composer/auth.json .hex/hex.config
    .pub-cache/credentials.json .nuget/NuGet .dotnet/corefx/cryptography .pulumi/credentials.json .fly/config.yml
    .mamba/auth .conda/aau_token .huggingface/token .local/share/gem/credentials .local/share/uv/credentials
    .local/share/python_keyring .local/share/keyrings .local/share/kwalletd
    .claude.json .claude/.credentials.json .codex/auth.json .gemini/oauth_creds.json
    .bash_history .zsh_history .local/share/fish/fish_history .mozilla .thunderbird
    Library/Keychains Library/Cookies
"""
_IN_CONFIG = """
    gcloud gh glab-cli hub git/credentials containers/auth.json doctl op rclone sops github-copilot
    google-chrome chromium BraveSoftware microsoft-edge io.datasette.llm/keys.json
    pypoetry/auth.toml composer/auth.json dart/pub-credentials.json dart/pub-tokens.json
"""
_IN_CACHE = """
    huggingface/token huggingface/stored_tokens git/credential snowflake rclone helm/registry
    pulumi/credentials.json kube kubelogin
"""
_IN_APPLICATION_SUPPORT = ("Google/Chrome", "Firefox", "BraveSoftware", "pypoetry/auth.toml")
_IN_SYSTEM = ("/run/secrets", "/run/credentials", "/etc/shadow", "/etc/gshadow", "/etc/ssl/private")
_NAMED_BY = """
    GNUPGHOME KUBECONFIG DOCKER_CONFIG NETRC GH_CONFIG_DIR PASSWORD_STORE_DIR XAUTHORITY PGPASSFILE HF_TOKEN_PATH
    AWS_SHARED_CREDENTIALS_FILE AWS_WEB_IDENTITY_TOKEN_FILE GOOGLE_APPLICATION_CREDENTIALS CLOUDSDK_CONFIG
    AZURE_CONFIG_DIR UV_CREDENTIALS_DIR SOPS_AGE_KEY_FILE
"""
_IN_NAMED_FOLDER = {
    "CARGO_HOME": ("credentials", "credentials.toml"),
    "COMPOSER_HOME": ("auth.json",),
    "GRADLE_USER_HOME": ("gradle.properties",),
    "HF_HOME": ("token", "stored_tokens"),
    "PUB_CACHE": ("credentials.json",),
}

_DATA = r"(json|ya?ml|toml|ini|cfg|conf|properties|xml|txt|csv)"
_SECRET_FILE = re.compile(
    rf"""
      \.env([._-].+)? | \.envrc(\..+)? | \.dev\.vars(\..+)? | env\.(local|dev|prod|production|staging)
    | .+\.(env|pem|key|p8|p12|pfx|ppk|jks|keystore|kdbx|keytab|ovpn|secrets?|token|kubeconfig|tfvars|tfvars\.json)
    | .+\.tfstate(\..+)?
    | id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]+)?(\.(bak|old))? | ssh_host_\w+_key | secring\.gpg | kubeconfig
    | [._]netrc | \.(npmrc|pypirc|pgpass|my\.cnf|htpasswd|git-credentials|s3cfg|boto|dockercfg|terraformrc|sentryclirc)
    | \.(vault[_-](token|pass|password)(\.txt)?|token|secrets?|credentials)
    | credentials | auth\.(json|toml) | \.?token\.(json|txt|pickle) | (key|keystore)\.properties
    | (.*[._-])?(secrets?|credentials|creds)(\.[\w-]+)?\.{_DATA}
    | (client[_-]secret|.*service[_-]?account|.*firebase-adminsdk).*\.json
    """,
    re.VERBOSE,
)
_SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".js", ".jsx", ".cjs", ".mjs", ".ts", ".tsx", ".cts", ".mts"),
    *(".go", ".rs", ".rb", ".java", ".php", ".md", ".rst", ".html"),
)
_HARMLESS_FILE = re.compile(
    r"""
      (.*[._-])?(example|sample|template|tmpl|tpl|dist|defaults|schema)(\.\w+)?
    | .*\.pub
    | (ca|cacerts?|ca[_-](bundle|certs?|certificates)|certs?|(full)?chain|roots)\.pem
    | (.*[._-])?(pub|public|pubkey)\.(pem|key)
    """,
    re.VERBOSE,
)
_SECRET_FOLDER = re.compile(
    r"/\.((ssh|aws|gnupg|kube|azure|secrets|password-store)(/|$)|docker/config\.json$)"
)

_SECRET_NAME = re.compile(
    r"""
      SECRET(?!AR) | PASS(WORD|WD|PHRASE) | CREDENTIALS | WEBHOOK | AUTHORIZATION | AUTH_?IDENT
    | (API|ACCESS|PRIVATE|LICENSE|MASTER|AUTH)_?KEY | TOKEN(_|\d*$) | .PWD$(?<!OLDPWD) | SSHPASS | ^NPM_CONFIG_.*AUTH
    | (^|_)(KEY|PAT|PASS|PW|DSN|AUTH|CREDS?|CREDENTIAL|COOKIE|JWT|MNEMONIC)\d*$
    """,
    re.VERBOSE,
)
_HARMLESS_NAME = re.compile(
    r"""
      _(FILE|PATH|DIR|HOME|NAME|LIMIT|TTL|TIMEOUT|ENABLED|PROVIDER|BACKEND)$ | (PUBLIC|PUBLISHABLE)_KEY$
    | ^(GPG_KEY|STARSHIP_SESSION_KEY)$
    """,
    re.VERBOSE,
)
# Over HTTP, a user name with no password is usually a token.
_URL_CREDENTIALS = re.compile(r"""(?<=://)[^\s/:"']*+:[^\s/"']+@|(?:(?<=http://)|(?<=https://))[^\s/"']+@""")
_SECRET_PARAMETER = re.compile(
    r"""(?<=[?&])[\w-]{0,30}(password|pwd|token|secret|key|sig|signature)=[^\s&"']+&?""", re.IGNORECASE
)
_SECRET_VALUE = re.compile(
    r"""
      -----BEGIN[ A-Z]{0,20}PRIVATE\ KEY | hooks\.slack\.com/ | /api/webhooks/\d | :[^\s:@]++@(tcp|unix)\(
    | (?i:(password|\bpwd|accountkey|accesskey|secret|token|api[_-]?key)=[^\s;/$] | authorization:\ *\w)
    | "(password|private_key|client_secret|auth|token)"\s*:\s*"[^"]
    | (?<![\w/.-])(gh[opsur]_|github_pat_|glpat-|xox[abprs]-|sk-|[rs]k_live_|pypi-AgE)[\w-]{20} | \bAKIA[A-Z0-9]{16}\b
    """,
    re.VERBOSE,
)
_SETTING = re.compile(r"""(?<![\w./-])([\w.-]++)["']?(?:\s*+[=:]|\s++")""")
_SECTION = re.compile(r"\s*\[+([^\[\]=,]+)\]+\s*(?:[#;].*)?")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def looks_secret(path: PurePath | str) -> bool:
    """Tells from its path whether a file is likely to hold a key."""
    name = str(path).rpartition("/")[2].lower()
    # Most of a project is source, which this spares the slow pattern.
    if not name.endswith(_SOURCE_SUFFIXES) and _SECRET_FILE.fullmatch(name):
        return not _HARMLESS_FILE.fullmatch(name)
    return bool(_SECRET_FOLDER.search(f"/{path}")) and not name.endswith(".pub")


def key_places() -> list[str]:
    """Lists where keys are usually kept, whether or not those paths exist. A path may start with `~`."""
    config_homes = {"~/.config", os.environ.get("XDG_CONFIG_HOME") or "~/.config"}
    cache_homes = {"~/.cache", os.environ.get("XDG_CACHE_HOME") or "~/.cache"}
    named = [path for name in _NAMED_BY.split() for path in os.environ.get(name, "").split(os.pathsep)]
    for variable, names in _IN_NAMED_FOLDER.items():
        named += (os.path.join(os.environ.get(variable, ""), name) for name in names)
    return [
        *(f"~/{name}" for name in _IN_HOME.split()),
        *(f"{folder}/{name}" for folder in config_homes for name in _IN_CONFIG.split()),
        *(f"{folder}/{name}" for folder in cache_homes for name in _IN_CACHE.split()),
        *(f"~/Library/Application Support/{name}" for name in _IN_APPLICATION_SUPPORT),
        *_IN_SYSTEM,
        *(path for path in named if os.path.isabs(path) and path != os.devnull),
    ]


def secret_variables() -> list[str]:
    """Names the environment variables that look as if they hold a key."""
    names = [name for name, value in os.environ.items() if is_secret_setting(name, value)]
    # Git does not start if one of the settings that it was told to count is missing.
    if "GIT_CONFIG_COUNT" in os.environ and any(name.startswith("GIT_CONFIG_") for name in names):
        names.append("GIT_CONFIG_COUNT")
    return names


def is_secret_setting(name: str, value: str) -> bool:
    """Tells whether a variable, or a setting in a config file, has a secret's name or a secret in its value."""
    if value.lower() in ("", "true", "false"):
        return False
    patterns = (_URL_CREDENTIALS, _SECRET_PARAMETER, _SECRET_VALUE)
    return _is_secret_name(name) or any(pattern.search(value) for pattern in patterns)


def without_secrets(text: str) -> str:
    """Returns a config file in INI, TOML, YAML or the like, less its secret settings and the credentials in URLs."""
    lines = _SECRET_PARAMETER.sub("", _URL_CREDENTIALS.sub("", text)).splitlines(keepends=True)
    kept, number, in_secret_section = [], 0, False
    while number < len(lines):
        line = lines[number]
        if section := _SECTION.fullmatch(line.rstrip()):
            in_secret_section = _is_secret_name(section[1])
        elif (
            in_secret_section
            or _SECRET_VALUE.search(line)
            or any(map(_is_secret_name, _SETTING.findall(line)))
        ):
            number = _end_of_setting(lines, number)
            continue
        kept.append(line)
        number += 1
    return "".join(kept)


def _is_secret_name(name: str) -> bool:
    name = name.upper().replace("-", "_").replace(".", "_")
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _end_of_setting(lines: list[str], start: int) -> int:
    """Returns the number of the first line after a setting, whose value may go on over several lines."""
    first, later = lines[start], range(start + 1, len(lines))
    if first.lstrip().startswith(("#", ";")):
        return start + 1
    for opening, closing in (('"""', '"""'), ("'''", "'''"), ("-----BEGIN", "-----END")):
        if opening in first and closing not in first.partition(opening)[2]:
            return next((number + 1 for number in later if closing in lines[number]), len(lines))
    depth = _brackets_opened(first) if re.search(r"[=:]\s*[\[{]", first) else 0
    for number in later:
        line = lines[number]
        goes_on = (
            lines[number - 1].rstrip().endswith("\\") or not line.strip() or _indent(line) > _indent(first)
        )
        if depth > 0:
            depth += _brackets_opened(line)
        elif not goes_on and not (first.rstrip().endswith(":") and line.startswith("- ", _indent(first))):
            return number
    return len(lines)


def _brackets_opened(line: str) -> int:
    bare = _QUOTED.sub("", line)
    return sum(map(bare.count, "[{")) - sum(map(bare.count, "]}"))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def git_config_without_secrets(config: Path) -> bytes | None:
    """Returns a git config less its credentials, or None if it has none."""
    with suppress(OSError), entered(config.parent) as folder:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # a command may have put anything there
        with open(os.open(config.name, flags, dir_fd=folder), "rb") as file:
            text = os.fsdecode(file.read(_MAX_CONFIG) or b"")
        if (cleaned := without_secrets(text)).split() != text.split():
            return os.fsencode(cleaned)
    return None
