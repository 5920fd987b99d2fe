"""Turns what follows `npu-sim run` or `check` into a command line."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

_PYTHON = (sys.executable, "--")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")


class StartError(Exception):
    """The program was found, but could not be started."""


class Program(NamedTuple):
    typed: list[str]
    interpreter: tuple[str, ...] = ()

    @property
    def command(self) -> list[str]:
        return [*self.interpreter, *self.typed]


def _first_line(file: str) -> str:
    if os.path.isfile(file):  # Reading a pipe would take its contents from the program.
        with contextlib.suppress(OSError), open(file, "rb") as stream:
            return os.fsdecode(stream.readline(256)).removesuffix("\n")
    return ""


def _from_file(file: str, arguments: list[str]) -> Program:
    words, line = [file, *arguments], _first_line(file)
    runs_itself = line.startswith(("#!", "\x7fELF"))
    if shutil.which(file):
        if runs_itself:
            return Program(words)
        if file.endswith(".sh"):  # The system would refuse it, but a shell runs it.
            return Program(words, ("bash", "--"))
    elif file.endswith(".sh") or (runs_itself and "python" not in line):
        raise ValueError(f"{file!r} is not executable. Use chmod +x, or put its interpreter first")
    return Program(words, _PYTHON)


def find(words: list[str], search_path: str) -> Program:
    """A Python script, then a command as a shell finds it, then any other file.

    Raises ValueError if the first word is none of these.
    """
    name = words[0]
    is_script = name.endswith(_PYTHON_SUFFIXES)
    if is_script and os.path.exists(name):
        return Program(words, _PYTHON)
    if os.sep not in name and shutil.which(name, path=search_path):
        return Program(words)
    if os.path.exists(os.path.join(name, "__main__.py") if os.path.isdir(name) else name):
        return _from_file(name if os.sep in name else f"./{name}", words[1:])
    if is_script:
        raise ValueError(f"the script {name!r} does not exist")
    if os.sep in name:
        problem = "is a folder with no __main__.py" if os.path.isdir(name) else "does not exist"
        raise ValueError(f"{name!r} {problem}")
    advice = ". Give its arguments as separate words" * (" " in name)
    raise ValueError(f"the command {name!r} was not found on PATH{advice}")


@contextlib.contextmanager
def starting(program: Program, search_path: str) -> Iterator[None]:
    """Turns the system's refusal to start it into a StartError."""
    try:
        yield
    except OSError as error:
        name, reason = program.command[0], error.strerror
        line = _first_line(shutil.which(name, path=search_path) or name)
        # The system's "No such file" would seem to be about the script.
        if isinstance(error, FileNotFoundError) and line.startswith("#!"):
            reason = f"the interpreter in its first line, {line!r}, does not exist"
        raise StartError(f"cannot start {name!r}: {reason}") from None
