"""Which files, variables and settings count as secret."""

import configparser
import os
import tomllib
from pathlib import PurePath

import pytest
import yaml

from agentcli.workspace.secrets import key_places, looks_secret, secret_variables, without_secrets

SECRET_FILES = """
    .env .ENV api/.env.local .env.production.local .env-prod prod.env .envrc .dev.vars server.key tls/privkey.pem
    id_rsa id_ed25519_work release.jks cert.p12 credentials credentials.json gcp-credentials.json .netrc .npmrc
    .pypirc service-account.json serviceAccountKey.json client_secret_12.apps.json prod.tfvars terraform.tfstate
    terraform.tfstate.backup config/secrets.yml secrets.prod.yaml .streamlit/secrets.toml config/master.key
    .ssh/config deploy/.aws/config .docker/config.json auth.json .git-credentials
"""
OTHER_FILES = """
    .env.example .env.local.sample .env.template example.env .env.d.ts env.py environment.yml secrets.py token.js
    credentials.ts id_rsa.pub .ssh/id_rsa.pub id_rsa_test.go cacert.pem public.key secrets.example.yml
    terraform.tfvars.example tokenizer.json tokens.json package.json keys.md main.tf .docker/Dockerfile
    credentials/index.js serviceaccount.yaml
"""
SECRET_NAMES = """
    STRIPE_SECRET_KEY MYSQL_PWD PGPASSWORD DEPLOY_KEY GITHUB_PAT GCP_CREDENTIALS SENTRY_DSN SLACK_WEBHOOK_URL
    npm_config__auth npm_config_//example.org/:_authToken SECRET_KEY_BASE AWS_ACCESS_KEY_ID DB_PASS GH_TOKEN
    OPENAI_API_KEY_2 TF_TOKEN_example_org apikey
"""
SECRET_VARIABLES = {
    **dict.fromkeys(SECRET_NAMES.split(), "made-up"),
    "DATABASE_URL": "postgres://app:made-up@db/app",
    "REDIS_URL": "redis://:made-up@db",
    "PIP_INDEX_URL": "https://made-up@example.org/simple",
    "JDBC": "jdbc:postgresql://db/app?user=app&password=made-up",
    "ODBC": "Server=db;Uid=app;Pwd=made-up;",
    "GO_DB": "app:made-up@tcp(db:3306)/app",
    "IDENTITY": "-----BEGIN OPENSSH PRIVATE KEY-----\nmade-up",
    "GH": "ghp_" + "x" * 36,
}
OTHER_NAMES = """
    PWD OLDPWD TOKENIZERS_PARALLELISM MAX_TOKENS SSH_AUTH_SOCK GIT_AUTHOR_NAME PATH PASSWORD_STORE_DIR GPG_KEY
    GIT_ASKPASS KEYTIMEOUT GIT_CONFIG_KEY_0 STRIPE_PUBLISHABLE_KEY TIKTOKEN_CACHE_DIR XAUTHORITY
"""
OTHER_VARIABLES = {
    **dict.fromkeys(OTHER_NAMES.split(), "plain"),
    "DATABASE_URL": "postgres://app@localhost:5432/app?sslmode=disable",
    "REMOTE": "ssh://git@example.org:22/a.git",
    "REGISTRY": "https://example.org:8443/@scope/name",
    "EMPTY_TOKEN": "",
    "USE_AUTH": "false",
}


def test_secret_files_are_told_from_code_and_examples():
    assert [name for name in SECRET_FILES.split() if not looks_secret(PurePath(name))] == []
    assert [name for name in OTHER_FILES.split() if looks_secret(PurePath(name))] == []


@pytest.mark.parametrize(
    ("variables", "expected"), [(SECRET_VARIABLES, SECRET_VARIABLES), (OTHER_VARIABLES, {})]
)
def test_variables_are_judged_by_name_and_by_value(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert secret_variables() == list(expected)


def test_git_is_not_left_counting_a_withheld_setting(monkeypatch):
    settings = {"GIT_CONFIG_KEY_0": "http.extraheader", "GIT_CONFIG_VALUE_0": "Authorization: Basic made-up"}
    monkeypatch.setattr(os, "environ", settings | {"GIT_CONFIG_COUNT": "1"})
    assert secret_variables() == ["GIT_CONFIG_VALUE_0", "GIT_CONFIG_COUNT"]


def test_key_places_follow_moved_caches(monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "/c", "CARGO_HOME": "/r", "HF_HOME": "/h"})
    assert {"/c/huggingface/token", "/r/credentials.toml", "/h/token"} <= set(key_places())
    assert all(place.startswith(("/", "~/")) for place in key_places())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_npmrc_keeps_its_registries(newline):
    kept = ["registry=https://example.org/npm/", "@a:registry=http://auth:4873/", ""]
    secret = ["//example.org/npm/:_authToken=made-up", "_auth = made-up", "; _password=made-up"]
    assert without_secrets(newline.join(secret + kept)) == newline.join(kept)


def test_ini_keeps_its_urls():
    parser = configparser.ConfigParser()
    parser.read_string(
        without_secrets(
            "[global]\npassword =\n  made-up\nindex-url = https://me:made@up@example.org/simple\n"
            "extra-index-url =\n  https://made-up@example.org/a\n  https://example.org/b?token=made-up\n"
        )
    )
    assert dict(parser["global"]) == {
        "index-url": "https://example.org/simple",
        "extra-index-url": "\nhttps://example.org/a\nhttps://example.org/b?",
    }


def test_toml_stays_valid():
    text = (
        'token = """\nmade-up\n"""\napi-keys = [\n"made-up",\n]\nown = { url = "u", password = "made-up" }\n'
        'jobs = 2\n[pypi-token]\nmine = "made-up"\n[[index]]\nurl = "https://me:made-up@example.org"\n'
    )
    expected = {"jobs": 2, "pypi-token": {}, "index": [{"url": "https://example.org"}]}
    assert tomllib.loads(without_secrets(text)) == expected


def test_yaml_stays_valid():
    text = "scopes:\n  a:\n    npmAuthToken: |\n      made-up\n\n      made-up\n    server: s\n"
    text += "secrets:\n- made-up\nb: 1\n"
    assert yaml.safe_load(without_secrets(text)) == {"scopes": {"a": {"server": "s"}}, "b": 1}
