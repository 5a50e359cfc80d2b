"""The process that holds a thread's namespaces and overlays, and serves its proxy, while anything has a lease.

A lease is a connection to its socket. It sends one line of JSON, a `lease.Request`, and gets one back, a
`lease.Grant`. Each further line names a host that the proxy refused. The holder exits when the last lease is closed,
which the kernel does for a process that is killed. It imports only the standard library.
"""

import asyncio
import fcntl
import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from agentcli.core.files import file_name, open_private
from agentcli.workspace.sandbox import proxy
from agentcli.workspace.sandbox.lease import Grant, Request
from agentcli.workspace.sandbox.namespaces import Namespaces
from agentcli.workspace.sandbox.stand_ins import stand_in

_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_MAX_REQUEST = 1 << 22
_MAX_NAMED_HOSTS = 10
_FIRST_LEASE_WITHIN = 10


class Holder:
    def __init__(self, folder: Path, bwrap: str | None) -> None:
        """Without `bwrap`, as on macOS, it has no namespaces, and only serves the proxy."""
        self._folder = folder
        self._namespaces: Namespaces | None = None
        self._problem: str | None = None
        self._overlays: dict[str, str] = {}
        self._port_users: Counter[int] = Counter()
        self._port_servers: dict[int, ExitStack] = {}
        self._leases = 0
        self._server: asyncio.Server | None = None
        self._is_over = asyncio.Event()
        try:
            self._namespaces = Namespaces(bwrap) if bwrap else None
        except OSError as error:
            self._problem = str(error)

    async def serve(self, listener: socket.socket) -> None:
        # From Python 3.13, `start_unix_server` looks up the socket's path, which holds only where it was bound.
        self._server = await asyncio.start_server(self._serve_lease, sock=listener, limit=_MAX_REQUEST)
        asyncio.get_running_loop().call_later(_FIRST_LEASE_WITHIN, self._end_if_unused)
        await self._is_over.wait()

    def _end_if_unused(self) -> None:
        if self._server and not self._leases:
            self._server.close()  # whoever has connected meanwhile gets no answer, and starts another holder
            self._is_over.set()

    async def _serve_lease(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._is_over.is_set():
            writer.close()
            return
        self._leases += 1
        refused: set[str] = set()

        def report(host: str) -> None:
            if host not in refused and len(refused) < _MAX_NAMED_HOSTS:
                refused.add(host)
                writer.write(f"{host}\n".encode())

        try:
            with ExitStack() as held, suppress(OSError, ValueError):
                request = json.loads(await reader.readline())
                try:
                    reply: object = self._grant(request, held, report)
                except OSError as error:
                    reply = {"error": str(error)}
                writer.write(json.dumps(reply).encode() + b"\n")
                while await reader.read(_MAX_REQUEST):
                    pass  # a command may have got hold of the connection, so nothing more is taken from it
        finally:
            writer.close()
            self._leases -= 1
            self._end_if_unused()

    def _grant(self, request: Request, held: ExitStack, report: Callable[[str], None]) -> Grant:
        if self._problem:
            raise OSError(self._problem)
        for path in request.get("stand_ins", ()):
            held.enter_context(stand_in(path))
        grant = Grant(pid=os.getpid(), nsenter=[], overlays=self._overlays, port=0, socket_table=None)
        if namespaces := self._namespaces:
            grant["nsenter"] = namespaces.nsenter_options(with_network="network" in request)
            grant["socket_table"] = namespaces.socket_table()
            for lower in set(request.get("overlays", ())) - self._overlays.keys():
                with suppress(OSError):  # the lease's owner does without
                    folder = self._folder / "overlays" / file_name(lower)
                    self._overlays[lower] = str(namespaces.overlay(lower, folder))
        if "network" in request:
            rules = proxy.NetworkRules(*request["network"])
            listener = self._listen_inside(0, socket.AF_INET)
            grant["port"] = listener.getsockname()[1]
            held.enter_context(_serving(proxy.serve_proxy(listener, rules, report), listener))
            for port in proxy.local_ports(rules) if namespaces else ():
                held.enter_context(self._opened(port))
        if "forward" in request:
            port, local_port = request["forward"]
            listener = socket.create_server((_LOOPBACK[socket.AF_INET], local_port))
            grant["port"] = listener.getsockname()[1]
            held.enter_context(
                _serving(proxy.serve_relay(listener, partial(self._dial_inside, port)), listener)
            )
        return grant

    @contextmanager
    def _opened(self, port: int) -> Iterator[None]:
        """Has a port of the thread's localhost lead to the machine's, while any lease asks for that."""
        if not self._port_users[port]:
            servers = self._port_servers[port] = ExitStack()
            for family in _LOOPBACK:
                with suppress(OSError):  # there is no IPv6, or the thread's own server has the port
                    listener = self._listen_inside(port, family)
                    servers.enter_context(_serving(proxy.serve_port(listener, port), listener))
        self._port_users[port] += 1
        try:
            yield
        finally:
            self._port_users[port] -= 1
            if not self._port_users[port]:
                self._port_servers.pop(port).close()

    def _socket_inside(self, family: int) -> socket.socket:
        made = self._namespaces.socket(family) if self._namespaces else socket.socket(family)
        made.setblocking(False)
        return made

    def _listen_inside(self, port: int, family: socket.AddressFamily) -> socket.socket:
        listener = self._socket_inside(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((_LOOPBACK[family], port))
        listener.listen()
        return listener

    async def _dial_inside(self, port: int) -> socket.socket:
        for family, address in _LOOPBACK.items():
            with suppress(OSError), ExitStack() as unless_connected:
                connection = unless_connected.enter_context(self._socket_inside(family))
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
                unless_connected.pop_all()
                return connection
        raise ConnectionRefusedError(port)


@contextmanager
def _serving(work: Coroutine[None, None, None], listener: socket.socket) -> Iterator[None]:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: listener.close())
    try:
        yield
    finally:
        task.cancel()


def main() -> None:
    """Takes the thread's folder and bubblewrap's path as arguments, and the listening socket as stdin."""
    if os.fork():  # whoever started it may be a job, which is stopped with all of its descendants
        os._exit(0)
    folder, *bwrap = sys.argv[1:]
    # Two holders must never mount the same overlay, so this one waits until the last has gone.
    fcntl.flock(open_private(Path(folder, "holder.lock")), fcntl.LOCK_EX)
    asyncio.run(Holder(Path(folder), next(iter(bwrap), None)).serve(socket.socket(fileno=0)))
