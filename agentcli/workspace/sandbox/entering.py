"""Starting a command in a thread's sandbox, or in the view of its worktree. The supervisor imports this."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from agentcli.core.launch import ViewSpec
from agentcli.workspace.mounts import Access, Mount
from agentcli.workspace.sandbox import bubblewrap, seatbelt, uv
from agentcli.workspace.sandbox.lease import Lease, Request

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_OWN_HOSTS = "localhost,127.0.0.1,::1"


class Entrance:
    """A lease, and the command line, environment and descriptors with which one process starts under it."""

    def __init__(
        self,
        spec: ViewSpec,
        directory: Path,
        argv: Sequence[str],
        environment: dict[str, str],
        *,
        dies_with_us: bool = False,
    ) -> None:
        """`directory` is the real path of the one that it works in. Raises `OSError` if the view cannot be had."""
        mounts = [Mount(Path(path), Access(how), Path(real)) for path, how, real in spec["mounts"]]
        private = [str(each.real_path) for each in mounts if each.access is Access.PRIVATE]
        request = Request(overlays=[*filter(os.path.isdir, private)], stand_ins=spec["stand_ins"])
        if network := spec["network"]:
            request["network"] = network["allow"], network["deny"], _users_proxies()
        self.lease = Lease(Path(spec["folder"]), spec["bwrap"], request)
        self.is_confined = spec["is_confined"]
        self.descriptors: list[int] = []
        self.environment = dict(environment)
        self._files = ExitStack()
        try:
            if network:
                self._use_proxy()
            if network and uv.is_offline(directory, argv, network["allow"]):
                self.environment.setdefault("UV_OFFLINE", "1")
            if sys.platform == "darwin":
                self.argv = seatbelt.command(spec, mounts, self.lease.grant["port"], argv)
            else:
                self.argv = self._in_bubblewrap(spec, mounts, argv, dies_with_us)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._files.close()
        self.lease.close()

    def _use_proxy(self) -> None:
        environment = self.environment
        for name in [name for name in environment if name.lower() in _PROXIES]:
            del environment[name]
        address = f"http://127.0.0.1:{self.lease.grant['port']}"
        ours = {"http_proxy": address, "https_proxy": address, "no_proxy": _OWN_HOSTS}
        environment |= ours | {name.upper(): value for name, value in ours.items()}

    def _in_bubblewrap(
        self, spec: ViewSpec, mounts: list[Mount], argv: Sequence[str], dies_with_us: bool
    ) -> list[str]:
        options = (
            bubblewrap.options(spec, mounts, self.lease.grant["overlays"])
            + ["--die-with-parent"] * dies_with_us
        )
        # nsenter and bubblewrap are still outside, and must not load a library that a command has written.
        for name in [name for name in self.environment if name.startswith("LD_")]:
            options += ["--setenv", name, self.environment.pop(name)]
        if self.is_confined:
            rules = self._files.enter_context(bubblewrap.system_call_filter(spec))
            # Bubblewrap keeps the lease open for as long as any process is inside.
            self.descriptors = [rules.fileno(), self.lease.fileno()]
            options += ["--seccomp", str(rules.fileno()), "--sync-fd", str(self.lease.fileno())]
        assert spec["nsenter"] and spec["bwrap"]
        return [spec["nsenter"], *self.lease.grant["nsenter"], spec["bwrap"], *options, "--", *argv]


def _users_proxies() -> dict[str, str]:
    found = {name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXIES}
    return {name.removesuffix("_proxy"): address for name, address in found.items() if address}
