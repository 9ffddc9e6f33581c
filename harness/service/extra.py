"""Imports the parts that need the extra `serve`, and holds what both ends of a connection agree on."""

import ipaddress
import pkgutil
from typing import Any

from harness.batch.lines import MOST_CHARACTERS
from harness.errors import UsageError

TOKEN = "KERNELGAUGE_TOKEN"  # A variable, since any user of a machine can read a command's flags.
MOST_REQUEST_BYTES = MOST_CHARACTERS
TOO_LARGE = f"the request has more than {MOST_REQUEST_BYTES:,} bytes, which is the limit"


def load(name: str) -> Any:
    try:
        return pkgutil.resolve_name(f"harness.service.{name}")
    except ModuleNotFoundError as error:
        remedy = "install it with `pip install '.[serve]'` in a checkout"
        raise UsageError(f"grading over HTTP needs {error.name}: {remedy}") from None


def authorization(token: str) -> str:
    """Returns the header that carries a token."""
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise UsageError("a token may hold only printable ASCII, and no space")
    return f"Bearer {token}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
