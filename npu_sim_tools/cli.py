"""The `npu-sim` command."""

import argparse
import os
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from npu_sim_tools import _native, activation, chips, ops, programs


def _add_program_arguments(parser: argparse.ArgumentParser, soc_help: str) -> None:
    parser.add_argument("--soc", action="append", default=[], metavar="CHIP", help=soc_help)
    parser.add_argument("--devices", default="", metavar="N", help="number of cards, 1 to 64")
    parser.add_argument("--memory", default="", metavar="SIZE", help="per card, such as 2GiB")
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a command or a Python script, and its arguments"
    )
    parser.set_defaults(parser=parser)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="npu-sim", description="Run PyTorch programs on a simulated Huawei Ascend NPU."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("chips", help="list the chips and what they can do")
    lookup = commands.add_parser("ops", help="say how each chip runs an op, and what it takes")
    lookup.add_argument(
        "name", nargs="?", help="such as addmm or npu_rms_norm (default: list torch_npu's own ops)"
    )
    lookup.set_defaults(parser=lookup)

    usage = "%(prog)s [options] (command | script.py | -m module) [arguments ...]"
    run = commands.add_parser(
        "run", help="run a program written for torch_npu", usage=usage, allow_abbrev=False
    )
    _add_program_arguments(run, "the chip (default: NPU_SIM_SOC, or Ascend950)")

    check = commands.add_parser(
        "check",
        help="report what will break on each chip",
        usage=usage,
        allow_abbrev=False,
        epilog="Exits with 0 when clean, 1 with findings, and 2 if the program failed or ran "
        "no op on the device, or a report could not be written.",
    )
    check.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    check.add_argument("--html", type=Path, metavar="FILE", help="also write it as one web page")
    check.add_argument(
        "--stop-at-refusal",
        action="store_true",
        help="raise the chip's error at a refused op, instead of running it to find more",
    )
    _add_program_arguments(check, "a chip; repeat the option or use commas for several")
    return parser


def _program(options: argparse.Namespace, search_path: str) -> programs.Program:
    if options.module:
        return programs.Program(["-m", *options.module, *options.program], (sys.executable,))
    if words := options.program[options.program[:1] == ["--"] :]:
        return programs.find(words, search_path)
    raise ValueError("name a script or a command to run, or a module with -m")


def _environment(options: argparse.Namespace) -> dict[str, str]:
    environment = dict(os.environ)
    for option, variable, validate in (
        ("devices", "NPU_SIM_DEVICES", _native.parse_card_count),
        ("memory", "NPU_SIM_MEMORY", _native.parse_memory),
    ):
        if value := getattr(options, option).strip():
            validate(os.fsencode(value), f"--{option}")
            environment[variable] = value
    # So that torchrun is found beside npu-sim, even in an environment that was not activated.
    activation.append_to_path(environment, sysconfig.get_path("scripts"))
    activation.activate_in(environment)
    return environment


def _check_writable(files: list[Path]) -> None:
    """Only writing to a file tells for sure. It is left as it was."""
    if len({os.path.realpath(file) for file in files}) < len(files):
        raise ValueError("--json and --html name the same file")
    for file in files:
        try:
            if file.is_fifo() and os.access(file, os.W_OK):
                continue  # Its reader would take our closing it for the end of the report.
            existed = file.exists()
            with file.open("ab", buffering=0) as stream:
                stream.write(b"")
            if not existed:
                file.resolve().unlink()
        except OSError as error:
            reason = f"cannot write the report to {str(file)!r}: {error.strerror}"
            raise ValueError(reason) from None


def _become(program: programs.Program, environment: dict[str, str]) -> NoReturn:
    """Replacing this process passes on its streams, signals and exit status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with programs.starting(program, environment["PATH"]):
        os.execvpe(program.command[0], program.command, environment)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _make_parser().parse_args(arguments)
    if options.command == "chips":
        print(chips.capability_table())
        return 0
    parser: argparse.ArgumentParser = options.parser
    try:
        if options.command == "ops":
            print(ops.npu_op_table() if options.name is None else ops.describe(options.name))
            return 0
        environment = _environment(options)
        program = _program(options, environment["PATH"])
        chosen = chips.parse_chips(options.soc, "--soc") or chips.default_chips()
        if options.command == "run":
            if len(chosen) > 1:
                raise ValueError("run takes one chip; check takes several")
            _become(program, {**environment, "NPU_SIM_SOC": chosen[0].typed})
        _check_writable([file for file in (options.json, options.html) if file])
    except (ValueError, programs.StartError) as error:
        parser.error(str(error))

    from npu_sim_tools.check import check  # `run` need not wait for the report libraries.
    from npu_sim_tools.journal import STOP_AT_REFUSAL_VARIABLE

    environment[STOP_AT_REFUSAL_VARIABLE] = "1" * options.stop_at_refusal
    try:
        return check(program, environment, chosen, options.json, options.html)
    except programs.StartError as error:
        parser.error(str(error))
