"""The system call filter. It closes what namespaces do not: keyrings, io_uring, and typing into a terminal."""

import errno
import struct
from typing import NamedTuple


class _Architecture(NamedTuple):
    audit: int  # AUDIT_ARCH_*
    socket: int
    socketpair: int
    ioctl: int
    keyrings: tuple[int, ...]  # add_key, request_key and keyctl


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 41, 53, 16, (248, 249, 250)),
    "aarch64": _Architecture(0xC00000B7, 198, 199, 29, (217, 218, 219)),
    "riscv64": _Architecture(0xC00000F3, 198, 199, 29, (217, 218, 219)),
}
_IO_URING_SETUP = 425  # a ring can make sockets without the system call
_FIRST_X32_CALL = 0x40000000
_FAMILIES = (2, 10, 16)  # AF_INET, AF_INET6 and AF_NETLINK, which the network namespace confines
_UNIX = 1
_TYPING = (0x5412, 0x541C)  # TIOCSTI and TIOCLINUX, which would reach the user's shell from `threads shell`
_PAIR_TYPES = (1, 5)  # SOCK_STREAM and SOCK_SEQPACKET; a datagram pair could send to any path
_TYPE_MASK = 0xF

# Classic BPF, and offsets into `struct seccomp_data`.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> list[bytes]:
    return [struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)]


def _when(value: int, then: list[bytes], test: int = _IF_EQUAL) -> list[bytes]:
    return _step(test, value, 0, len(then)) + then


_ALLOW = _step(_RETURN, 0x7FFF0000)
_REFUSE = _step(_RETURN, 0x00050000 | errno.EPERM)
_MISSING = _step(_RETURN, 0x00050000 | errno.ENOSYS)  # programs then do without


def _only(values: tuple[int, ...]) -> list[bytes]:
    return [step for value in values for step in _when(value, _ALLOW)] + _REFUSE


def compile_filter(machine: str, *, allows_unix_sockets: bool) -> bytes:
    """Compiles the filter for a processor, as `uname -m` names it. Raises `OSError` for an unknown one."""
    if not (calls := _ARCHITECTURES.get(machine)):
        raise OSError(f"there is no system call filter for {machine}")
    families = (_UNIX, *_FAMILIES) if allows_unix_sockets else _FAMILIES
    pairs = _step(_LOAD, _SECOND_ARGUMENT) + _step(_AND, _TYPE_MASK) + _only(_PAIR_TYPES)
    typing = [step for request in _TYPING for step in _when(request, _REFUSE)]
    native = [
        *_step(_LOAD, _NUMBER),
        *_when(_FIRST_X32_CALL, _MISSING, _IF_AT_LEAST),
        *(step for number in (_IO_URING_SETUP, *calls.keyrings) for step in _when(number, _MISSING)),
        *_when(calls.socket, _step(_LOAD, _FIRST_ARGUMENT) + _only(families)),
        *_when(calls.socketpair, _ALLOW if allows_unix_sockets else pairs),
        *_when(calls.ioctl, _step(_LOAD, _SECOND_ARGUMENT) + typing + _ALLOW),
        *_ALLOW,
    ]
    return b"".join(_step(_LOAD, _ARCHITECTURE) + _when(calls.audit, native) + _MISSING)
