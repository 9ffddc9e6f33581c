"""Defines the ways in which a build fails."""

import re

MAX_COMPILER_LINES = 30


class BuildError(RuntimeError):
    """The source does not compile, link or load. The message holds the compiler's own lines."""


class NotEmulated(RuntimeError):
    """The source may be right, but it needs a GPU."""


class ToolchainError(RuntimeError):
    """This machine cannot build. The message names the remedy."""


class NoCompiler(ToolchainError):
    """It lacks a compiler, as an image for serving does."""


class MachineError(ToolchainError):
    """A compiler or a disk of this machine has failed, so nothing is known of the source. A later try may work."""


class CompilerStopped(MachineError):
    """A compiler was killed. That is the machine's fault, unless the source makes it take all memory."""


def compiler_lines(log: str) -> str:
    """Returns the diagnostics in a ninja log, from the first error on, less commands, includes and scratch paths."""
    commands = r"Error building extension|\[\d+/\d+\] |FAILED: |ninja: |.* -DTORCH_EXTENSION_NAME="
    noise = re.compile(commands + r"|(In file included| +) from .*:\d+[,:]$")
    lines = [re.sub(r"/.*?/scratch-[^/]*/", "", line)[:400] for line in log.splitlines() if not noise.match(line)]
    lines = [line for line in lines if line.strip()]
    first = next((i for i, line in enumerate(lines) if re.search(r"\b(error|fatal)\b ?:|undefined", line)), 0)
    # An error inside a template comes after the line of the user's that asked for it.
    first = next((i for i in range(first - 1, max(first - 4, -1), -1) if "required from here" in lines[i]), first)
    return "\n".join(lines[first : first + MAX_COMPILER_LINES]) or log[-2000:]
