"""Pauses a command at each system call that would change a file, until the file has been backed up.

A seccomp filter selects the calls, so it holds for every process and thread of the command, in any language. From
Linux 5.5 the kernel notifies us through a descriptor. On older kernels, and under another listener, we use ptrace.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import ctypes
import os
import select
import struct
from collections.abc import Callable, Sequence

from .backups import APPEND, LINK, REMOVE, SYSTEM_FOLDERS, TRUNCATE, UPDATE, Backups

# Each call's number on x86-64 and on aarch64, which argument is each of its paths, and how it changes them. A number
# there is the argument that holds the flags of `open`. In the calls that have "at" in their names, a path is relative
# to the descriptor before it.
_CALLS: dict[str, tuple[tuple[int, int | None], tuple[int, ...], str | int]] = {
    "open": ((2, None), (0,), 1),
    "openat": ((257, 56), (1,), 2),
    "openat2": ((437, 437), (1,), 2),
    "creat": ((85, None), (0,), TRUNCATE),
    "truncate": ((76, 45), (0,), TRUNCATE),
    "chmod": ((90, None), (0,), APPEND),  # MindSpore makes a checkpoint unreadable before it replaces it
    "fchmodat": ((268, 53), (1,), APPEND),
    "mkdir": ((83, None), (0,), APPEND),  # these four show that what stands at a path is the command's own
    "mkdirat": ((258, 34), (1,), APPEND),
    "symlink": ((88, None), (1,), APPEND),
    "symlinkat": ((266, 36), (2,), APPEND),
    "link": ((86, None), (0, 1), LINK),
    "linkat": ((265, 37), (1, 3), LINK),
    "unlink": ((87, None), (0,), REMOVE),
    "unlinkat": ((263, 35), (1,), REMOVE),
    "rmdir": ((84, None), (0,), REMOVE),
    "rename": ((82, None), (0, 1), REMOVE),
    "renameat": ((264, 38), (1, 3), REMOVE),
    "renameat2": ((316, 276), (1, 3), REMOVE),
}
# The column above, the architecture as seccomp names it, and the number of the call `seccomp`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_COLUMN, _ARCHITECTURE, _SECCOMP = _MACHINES.get(os.uname().machine, (0, 0, -1))
_NAMES = {number: name for name, (numbers, _, _) in _CALLS.items() if (number := numbers[_COLUMN])}
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _NOTIFY = 0x7FFF0000, 0x7FF00000, 0x7FC00000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _UNINTERRUPTED = 1, 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NO_NEW_PRIVILEGES, _SET_TRACER = 38, 0x59616D61
_PTRACE_CONT, _PTRACE_SEIZE, _PTRACE_LISTEN = 7, 0x4206, 0x4208
_FOLLOW_CHILDREN_AND_FILTER, _EVENT_SECCOMP, _EVENT_STOP = 0x8E, 7, 128
_AT_FDCWD, _ALL_THREADS, _SIGTRAP, _SIGKILL, _EPERM = -100, 0x40000000, 5, 9, 1

_libc = ctypes.CDLL(None, use_errno=True)


class Interceptor:
    """Make it before the fork. The child then calls `install`, and the parent `serve`."""

    def __init__(self, backups: Backups, on_failure: Callable[[OSError], None]) -> None:
        self._backups, self._on_failure = backups, on_failure
        self._parent, self._child = _socket.socketpair()

    def install(self) -> bool:
        """Returns False if this system lets us intercept nothing."""
        self._parent.close()
        release = tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2])
        flags = _KEEP_SPECULATION * (release >= (4, 17)) | _UNINTERRUPTED * (release >= (5, 19))
        if release >= (5, 5) and (listener := _install_filter(_NOTIFY, flags | _NEW_LISTENER)) >= 0:
            self._child.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
            return True
        _call(_libc.prctl, _SET_TRACER, os.getppid(), 0, 0, 0)
        self._child.send(b".")
        return bool(self._child.recv(1)) and _install_filter(_TRACE, flags & _KEEP_SPECULATION) == 0

    def serve(self, pid: int) -> None:
        self._child.close()
        with contextlib.closing(self._parent):
            asked, descriptors, _, _ = self._parent.recvmsg(1, _socket.CMSG_SPACE(4))
            if descriptors:
                _thread.start_new_thread(self._answer_notifications, struct.unpack("i", descriptors[0][2]))
            elif asked and not os.fork():  # a process of its own, so that its waiting does not mix with the parent's
                try:
                    if _call(_libc.ptrace, _PTRACE_SEIZE, pid, 0, _FOLLOW_CHILDREN_AND_FILTER) == 0:
                        self._parent.send(b".")
                        self._trace()
                finally:
                    os._exit(0)

    def _answer_notifications(self, listener: int) -> None:
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while poller.poll()[0][1] & select.POLLIN:  # until the last process has gone
            notification = ctypes.create_string_buffer(80)
            if _call(_libc.ioctl, listener, _RECEIVE, notification) == 0:
                key, pid, number, *arguments = struct.unpack("QI4xi12x6Q", notification.raw)
                error, flags = (0, _CONTINUE) if self._allows(pid, number, arguments) else (-_EPERM, 0)
                _call(_libc.ioctl, listener, _SEND, struct.pack("QqiI", key, 0, error, flags))

    def _trace(self) -> None:
        """Raises ChildProcessError when the last process has gone."""
        while True:
            pid, status = os.waitpid(-1, _ALL_THREADS)
            event, signal = status >> 16, os.WSTOPSIG(status)
            if event == _EVENT_SECCOMP:
                with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/syscall", "rb") as file:
                    number, *arguments = (int(word, 0) for word in file.read().split())
                    self._allows(pid, number, arguments)
            if os.WIFSTOPPED(status):
                is_suspended = event == _EVENT_STOP and signal != _SIGTRAP
                _call(_libc.ptrace, _PTRACE_LISTEN if is_suspended else _PTRACE_CONT, pid, 0, 0 if event else signal)

    def _allows(self, pid: int, number: int, arguments: Sequence[int]) -> bool:
        """Backs up what the call would change. If that fails, the process is killed."""
        try:
            how, paths = _changes(pid, _NAMES[number], arguments)
        except (OSError, KeyError, OverflowError):  # the process has gone, or its call will fail
            return True
        try:
            if how == LINK:
                self._backups.before_link(*paths)
            elif len(paths) == 2:
                self._backups.before_rename(*paths)
            elif paths:
                self._backups.before_change(paths[0], how)
        except OSError as error:
            self._on_failure(OSError(error.errno, error.strerror or str(error), paths[-1]))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, _SIGKILL)
            return False
        return True


def _call(function: Callable[..., int], *arguments: object) -> int:
    return function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))


def _install_filter(action: int, flags: int) -> int:
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, name in _NAMES.items():
        how, body = _CALLS[name][2], [(_RETURN, 0, 0, action)]
        if isinstance(how, int) and name != "openat2":  # so that reading a file costs nothing
            body = [(_LOAD, 0, 0, 16 + 8 * how), (_IF_ANY_BIT, 0, 1, _WRITES), *body, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    if (result := _call(_libc.syscall, _SECCOMP, _SET_FILTER, flags, header)) < 0:
        _call(_libc.prctl, _NO_NEW_PRIVILEGES, 1, 0, 0, 0)  # the kernel asks that of anyone but an administrator
        result = _call(_libc.syscall, _SECCOMP, _SET_FILTER, flags, header)
    return result


def _changes(pid: int, name: str, arguments: Sequence[int]) -> tuple[str, list[str]]:
    """How the call would change files, and their real paths."""
    _, positions, how = _CALLS[name]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        texts = [os.pread(memory.fileno(), 4096, arguments[at]).partition(b"\0")[0] for at in positions]
        if isinstance(how, int):
            flags = arguments[how]
            if name == "openat2":
                (flags,) = struct.unpack("Q", os.pread(memory.fileno(), 8, flags))
            if not flags & _WRITES:
                return "", []
            how = TRUNCATE if flags & os.O_TRUNC else APPEND if flags & os.O_APPEND else UPDATE
    paths = []
    for at, path in zip(positions, map(os.fsdecode, texts), strict=True):
        if path.startswith(SYSTEM_FOLDERS):  # /dev/stdout and /proc/self would mean our own
            return "", []
        descriptor = ctypes.c_int(arguments[at - 1]).value if at and "at" in name else _AT_FDCWD
        if not path.startswith("/"):
            base = os.readlink(f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}")
            path = f"{base}/{path}"
        folder, last = os.path.split(path.rstrip("/"))
        paths.append(os.path.join(os.path.realpath(folder), last) if how == REMOVE else os.path.realpath(path))
    return how, paths
