"""What protects a thread, and so stays with it until the user changes it: its model, deny rules and check."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentcli.app.worktrees import sandbox_of
from agentcli.config.file import Config, load_config
from agentcli.config.resolve import Mode, in_project, resolve
from agentcli.config.settings import AgentConfig, Settings
from agentcli.core.errors import UsageError
from agentcli.core.events import Notice
from agentcli.core.messages import Json
from agentcli.providers import catalog
from agentcli.threads.origin import Origin
from agentcli.threads.thread import Thread

_OF_MODEL = {"model", "base_url"}
_OF_CHECK = {"check", "max_checks", "check_in_sandbox"}
_KEPT = {*_OF_MODEL, *_OF_CHECK, "deny"}


@dataclass(frozen=True)
class _Earlier:
    """What a thread last ran with."""

    flags: Settings
    table: AgentConfig | None  # its agent's, under its project's, if that can still be read
    config: Config | None
    origin: Origin | None

    @classmethod
    def of(cls, thread: Thread, config: Config, config_path: Path) -> "_Earlier":
        if not (origin := Origin.load(thread.root, thread.id)):
            return cls(Settings.model_construct(), None, None, None)
        stored = {key: value for key, value in origin.settings.items() if key in _KEPT}
        flags, old, table = Settings.parse(stored, f"thread {thread.id}"), None, None
        with suppress(UsageError):
            if origin.config:
                old = config if origin.config == str(config_path) else load_config(Path(origin.config))[0]
                there = in_project(
                    old, origin.agent, Path(origin.directory), flags, "run", catalog, has_thread=True
                )
                table = there.agent(origin.agent, config_path)
        return cls(flags, table, old, origin)


@dataclass(frozen=True)
class Continuation:
    """A session that is about to go on with a thread."""

    thread: Thread
    config: Config
    config_path: Path
    table: AgentConfig
    given: Settings
    mode: Mode
    changes_agent: bool  # the user has chosen another agent, and with it that agent's model and check

    def settings(self) -> tuple[Settings, Notice | None]:
        """Returns the caller's settings with what the thread keeps, and a line that says what that is."""
        earlier = _Earlier.of(self.thread, self.config, self.config_path)
        kept = self._model(earlier) | self._deny(earlier) | self._check(earlier)
        settings = self.given.overlaid(Settings.model_construct(None, **kept))
        if not (named := dict(self._described(kept, settings))):
            return settings, None
        return settings, Notice(
            "info", f"this thread keeps {'; '.join(named)} (change that with {', '.join(named.values())})"
        )

    def _model(self, earlier: _Earlier) -> Json:
        given, flags, old = self.given, earlier.flags, earlier.table
        if given.model or given.base_url:
            if given.base_url:
                return {"model": flags.model} if flags.model and not given.model else {}
            return {"base_url": flags.base_url} if flags.base_url and given.model == flags.model else {}
        kept = {key: value for key in _OF_MODEL if (value := getattr(flags, key))}
        if self.changes_agent and self.table.model:
            # A model that the user named for this thread yields only to one at the same provider.
            is_near = not flags.base_url and self._provider(flags.model or "") in self._present_providers()
            return {} if is_near else kept
        model = flags.model or (old and old.model)
        if old and model and (old.model, old.base_url) != (self.table.model, self.table.base_url):
            is_its_own = old.base_url and not catalog.has_other_provider(
                model, old.model or model, self.config.providers
            )
            kept = {"model": model} | ({"base_url": old.base_url} if is_its_own else {}) | kept
        kept = kept or self._model_of_last_answer(is_exact=not earlier.origin)
        if (model := kept.get("model") or model) and "base_url" not in kept:
            self._require_same_provider(model, earlier)
        return kept

    def _model_of_last_answer(self, *, is_exact: bool) -> Json:
        """An agent's config may choose another model for its threads, but not another provider."""
        last = next((each.model for each in self.thread.newest_first() if each.model), None)
        present = [catalog.full_name(*each, self.config.providers) for each in self._present_models()]
        if not last or last in present:
            return {}
        if not is_exact and self._provider(last) in self._present_providers():
            return {}
        # An imported thread must not choose weights to download.
        if catalog.is_embedded(last, self.config.providers):
            raise self._unreachable(last, f"-m {shlex.quote(last)}")
        return {"model": last}

    def _require_same_provider(self, model: str, earlier: _Earlier) -> None:
        name, providers = self._provider(model), self.config.providers
        is_moved = earlier.config and (
            getattr(earlier.config.providers.get(name), "base_url", None)
            != getattr(providers.get(name), "base_url", None)
        )
        if is_moved and earlier.origin:
            raise self._unreachable(model, f"--config {shlex.quote(str(earlier.origin.config))}")
        if not catalog.full_name(model, self.table.base_url, providers):
            raise self._unreachable(model, "its --base-url or --config")

    def _unreachable(self, model: str, fix: str) -> UsageError:
        return UsageError(
            f"thread {self.thread.id} was with {model}, and nothing was sent elsewhere; "
            f"pass {fix} to go on with that, or choose a model with -m"
        )

    def _present_models(self) -> list[tuple[str, str | None]]:
        """The model and fallbacks that a new thread would get, each with its address."""
        with suppress(UsageError):  # no model is chosen
            now = resolve(self.config, self.table, self.given, self.mode, catalog)
            return [(name, now.base_url) for name in (str(now.model), *now.fallback_models)]
        return []

    def _present_providers(self) -> set[str]:
        names = (catalog.full_name(*each, self.config.providers) for each in self._present_models())
        return {self._provider(name) for name in names if name}

    @staticmethod
    def _provider(model: str) -> str:
        return model.partition("/")[0]

    def _deny(self, earlier: _Earlier) -> Json:
        now = self.table.overlaid(self.given)
        rules = [*(earlier.table.deny if earlier.table else ()), *earlier.flags.deny]
        missing = [
            rule for rule in dict.fromkeys(rules) if rule not in now.deny or rule in earlier.flags.deny
        ]
        missing = [rule for rule in missing if rule not in self.given.deny]
        return {"deny": missing} if missing and not now.no_deny else {}

    def _check(self, earlier: _Earlier) -> Json:
        given, source = self.given, earlier.flags
        if "check" in given.model_fields_set or self.table.overlaid(given).no_check:
            return {}
        if "check" not in source.model_fields_set and not (self.changes_agent or self.table.check):
            source = earlier.table or source
        if not source.check:
            return {}
        if self.mode == "legacy" or ("until_idle" in given.model_fields_set and not given.until_idle):
            raise UsageError(
                f"thread {self.thread.id} keeps the check {shlex.quote(source.check)}, "
                "which needs a run that waits until idle; --no-check drops it"
            )
        return {
            key: getattr(source, key)
            for key in (_OF_CHECK & source.model_fields_set) - given.model_fields_set
        }

    def _described(self, kept: Json, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yields each kept thing that a new thread would lack, with the flag that changes it."""
        present = next(iter(self._present_models()), ("", None))
        model = settings.model or present[0]
        if kept.keys() & _OF_MODEL and (model, settings.base_url or present[1]) != present:
            yield (
                f"the model {model}" + (f" at {settings.storable_base_url}" if "base_url" in kept else ""),
                "-m",
            )
        if "deny" in kept:
            yield f"deny {', '.join(kept['deny'])}", "--no-deny"
        if "check" in kept:
            yield f"the check {shlex.quote(kept['check'])}", "--no-check"
        now, folder = self.table.overlaid(settings), sandbox_of(self.thread)
        if folder and not (now.auto or now.no_auto) and folder.read().is_kept:
            yield "its sandbox", "--no-auto"


def for_another_thread(current: Settings, first: Settings) -> Settings:
    """Drops what was chosen or kept for one thread, so that the next keeps its own. The `first` deny rules stay."""
    dropped = {*_KEPT, "headers", "no_auto", "no_check", "no_deny"}
    values = {key: getattr(current, key) for key in current.model_fields_set - dropped}
    return Settings.model_construct(None, **values, deny=first.deny)


def with_latest_protection(of_job: Json, origin: Origin | None) -> Json:
    """Brings the settings of a job's run up to date, as the thread may have moved to another model since."""
    if not origin:
        return of_job
    keys = {*_KEPT, "plan"}
    latest = {key: value for key, value in origin.settings.items() if key in keys}
    return {key: value for key, value in of_job.items() if key not in keys} | latest


def changes_protection(given: Settings) -> bool:
    return bool(given.model_fields_set & {*_KEPT, "no_check", "no_deny"})


def keep_protection(thread: Thread, chosen: Origin) -> None:
    """Stores what was chosen for a run that has no prompt, and so stores no origin of its own."""
    if origin := Origin.load(thread.root, thread.id):
        origin._replace(settings=with_latest_protection(origin.settings, chosen)).save(thread.root, thread.id)


def copy_protection(thread: Thread, copy: Thread) -> None:
    """Has a fork keep what its original keeps."""
    if origin := Origin.load(thread.root, thread.id):
        settings = {key: value for key, value in origin.settings.items() if key in _KEPT}
        Origin(origin.directory, origin.config, origin.agent, settings).save(copy.root, copy.id)
    if (folder := sandbox_of(thread)) and folder.read().is_kept and (copied := sandbox_of(copy)):
        with copied.editing() as state:
            state.is_kept = True
