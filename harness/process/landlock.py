"""Confines this thread, and all that it starts, through the kernel's Landlock calls."""

import ctypes
import enum
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from harness.errors import UsageError

LEAST_VERSION = 6  # It came with Linux 6.12, and is the first that stops signals.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS = 38
_TCP_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 3
_libc = ctypes.CDLL(None, use_errno=True)


class Access(enum.IntFlag):
    EXECUTE = 1 << 0
    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    LIST = 1 << 3
    MAKE_CHARACTER_DEVICE = 1 << 6
    MAKE_FILE = 1 << 8
    MAKE_BLOCK_DEVICE = 1 << 11
    TRUNCATE = 1 << 14
    CONTROL_DEVICE = 1 << 15
    ALL = (1 << 16) - 1

    READ = EXECUTE | READ_FILE | LIST
    OF_A_FILE = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | CONTROL_DEVICE
    OWN = ALL - MAKE_CHARACTER_DEVICE - MAKE_BLOCK_DEVICE


def _call(number: int, *arguments: int | bytes) -> int:
    words = (each if isinstance(each, bytes) else ctypes.c_long(each) for each in (number, *arguments))
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def version() -> int:
    """Returns the version of the kernel's Landlock, or 0 if it has none."""
    try:
        return _call(_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def require() -> None:
    if (found := version()) < LEAST_VERSION:
        has = f"has version {found}" if found else "has none, or has it turned off"
        raise UsageError(f"--sandbox needs Landlock of version {LEAST_VERSION} (Linux 6.12), and this kernel {has}")


def restrict(rules: Iterable[tuple[Path, Access]]) -> None:
    """Forbids TCP, signals to other processes, and every access to a file that no rule allows. It cannot be undone."""
    handled = struct.pack("QQQ", Access.ALL, _TCP_BIND_AND_CONNECT, _ABSTRACT_SOCKETS_AND_SIGNALS)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    for path, access in rules:
        if os.path.exists(path):
            # The descriptor stays open, because /proc would otherwise forget the file and the rule with it.
            allowed, place = access if path.is_dir() else access & Access.OF_A_FILE, os.open(path, os.O_PATH)
            _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, place), 0)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
