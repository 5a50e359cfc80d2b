"""The sandbox on macOS, by `sandbox-exec`. It has not been tried on a Mac.

Nothing can be mounted there, so each mount only says what may be done with its real path.
"""

from collections.abc import Sequence

from agentcli.core.launch import ViewSpec
from agentcli.workspace.mounts import Access, Mount

# What is not allowed here is denied, such as asking launchd or another application to run something.
_BASE = """\
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read ipc-posix-sem ipc-posix-shm pseudo-tty user-preference-read)
(allow file-read-metadata system-socket)
(allow file-read* (literal "/") (subpath "/dev"))
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-write-data file-ioctl (regex #"^/dev/(null|zero|ptmx|ttys[0-9]+|fd/[0-9]+)$"))"""
_CERTIFICATES = """\
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SecurityServer" "com.apple.ocspd"))"""
_NETWORK = """\
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup (global-name "com.apple.networkd" "com.apple.SystemConfiguration.configd"
  "com.apple.SystemConfiguration.DNSConfiguration"))"""
_PORT = '(allow network-outbound (remote ip "localhost:{0:d}"))'
_OWN_SOCKETS = "(allow network* (local unix-socket (subpath {0})) (remote unix-socket (subpath {0})))"
_ALL_SOCKETS = "(allow network* (local unix-socket) (remote unix-socket))"
_READ = "(allow file-read* (subpath {0}))\n(deny file-write* (subpath {0}))"
_RULES = {
    Access.HIDDEN: "(deny file-read-data file-write* (subpath {0}))",
    Access.READ: _READ,
    Access.PRIVATE: _READ,
    Access.WRITE: "(allow file-read* file-write* (subpath {0}))\n(deny file-write-unlink (literal {0}))",
}


def command(spec: ViewSpec, mounts: list[Mount], proxy_port: int, argv: Sequence[str]) -> list[str]:
    """Returns the command that runs `argv` in the sandbox."""
    mounts = sorted(mounts, key=lambda mount: len(mount.real_path.parts))
    profile, network = [_BASE], spec["network"]
    if network is None:
        profile += [_NETWORK, _CERTIFICATES, *[_ALL_SOCKETS] * spec["allows_unix_sockets"]]
    elif network["allow"]:
        from agentcli.workspace.sandbox.proxy import NetworkRules, local_ports

        ports = local_ports(NetworkRules(network["allow"], network["deny"], {}))
        profile += [_CERTIFICATES, *map(_PORT.format, ports)]
    profile += [_PORT.format(proxy_port)] if proxy_port else []
    # Paths are passed as parameters, so that no file name is read as a part of the profile.
    for number, mount in enumerate(mounts):
        profile.append(_RULES[mount.access].format(parameter := f'(param "P{number}")'))
        profile += [_OWN_SOCKETS.format(parameter)] * (str(mount.real_path) in spec["scratch"])
    parameters = [f"-DP{number}={mount.real_path}" for number, mount in enumerate(mounts)]
    return ["/usr/bin/sandbox-exec", "-p", "\n".join(profile), *parameters, "--", *argv]
