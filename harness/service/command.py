"""Grades what is sent to it over HTTP, until it is stopped. `kernelgauge.Grader(url=...)` is its client.

It listens on loopback. Any other address needs a token in $KERNELGAUGE_TOKEN, which every request must then carry.
"""

import contextlib
import os
import resource
import socket
from collections.abc import Sequence
from pathlib import Path

from harness.batch.tasks import find_problems
from harness.cli import command
from harness.errors import UsageError
from harness.service import extra
from harness.service.intake import Intake

HOST, PORT, QUEUE, OUT = "127.0.0.1", 8700, 4096, "served.jsonl"


def _parser() -> command.Parser:
    parser = command.Parser("serve", __doc__)
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help="a problem, a folder of them, or a clone of KernelBench")
    add("--host", default=HOST, metavar="ADDRESS", help=f"where to listen (default: {HOST})")
    add("--port", type=int, default=PORT, metavar="N", help=f"0 picks a free one (default: {PORT})")
    add("--out", type=Path, default=Path(OUT), metavar="FILE", help=f"the records (default: {OUT})")
    add("--queue", type=command.count, default=QUEUE, metavar="N", help=f"the most open jobs (default: {QUEUE})")
    command.add_machines(parser)
    command.add_options(parser)
    return parser


def _listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"port {port} of {host} cannot be used: {getattr(error, 'strerror', error)}") from None


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    options, host = command.options_of(arguments), arguments.host
    token = os.environ.pop(extra.TOKEN, None)  # No worker inherits it.
    if options.sandbox is False or options.ncu:
        raise UsageError("the service confines all that it receives, so it takes neither --no-sandbox nor --ncu")
    if not token and not extra.is_loopback(host):
        raise UsageError(f"--host {host} is not a loopback address, so it needs a token: set {extra.TOKEN}")
    service, problems = extra.load("server:Service"), find_problems(arguments.problems)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each waiting client holds a connection.
    with (
        _listener(host, arguments.port) as listener,
        contextlib.closing(Intake(options, arguments.jobs, arguments.ray, arguments.out, arguments.queue)) as intake,
    ):
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        service(intake, problems, token).run(listener, lambda: print(f"serving at {url}", flush=True))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))
