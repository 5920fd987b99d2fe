"""Runs clang-tidy on a build's units: `tidy.py BUILD_FOLDER [PATTERN ...]`."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(sys.argv[1])
FOLDER = BUILD / "tidy"


def sources_of(unit: Path) -> list[Path]:
    if unit.suffix == ".cpp":
        return [unit]
    return [ROOT / name for name in re.findall(r'#include "(.+\.cpp)"', unit.read_text())]


def join(sources: list[Path], joined: Path) -> list[str]:
    """Some checks skip included files, so a unit's are joined. Returns each line's place."""
    lines: list[str] = []
    places = []
    for source in sources:
        included = {line for line in lines if line.startswith("#include")}
        for number, line in enumerate(source.read_text().splitlines(), 1):
            lines.append("" if line in included else line)
            places.append(f"{source.relative_to(ROOT)}:{number}")
    joined.write_text("\n".join(lines) + "\n")
    return places


def tidy(entry: dict[str, str]) -> int:
    unit = Path(entry["file"])
    joined = FOLDER / f"{unit.parent.name}_{unit.stem}.cpp"
    places = join(sources_of(unit), joined)
    # clang-tidy cannot read GCC's precompiled header.
    options = re.sub(r"^\S+|-include \S+cmake_pch.hxx|-fopenmp| -o .*", "", entry["command"])
    command = f'clang-tidy --quiet --config-file=.clang-tidy "{joined}" -- {options}'
    done = subprocess.run(
        command, shell=True, cwd=ROOT, capture_output=True, text=True, check=False
    )
    pattern = rf"{re.escape(str(joined))}:(\d+)"
    print(re.sub(pattern, lambda found: places[int(found[1]) - 1], done.stdout), end="", flush=True)
    if done.returncode:
        print(done.stderr, end="", file=sys.stderr)
    return done.returncode


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    # One instruction set is enough.
    units = {
        each["file"]: each for each in json.loads((BUILD / "compile_commands.json").read_text())
    }
    entries = [each for file, each in units.items() if "cmake_pch" not in file]
    built = {source for each in entries for source in sources_of(Path(each["file"]))}
    if missing := {*ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("test/**/*.cpp")} - built:
        sys.exit(f"The build lacks {min(missing)}. Run scripts/test first.")
    chosen = [each for each in entries if re.search("|".join(sys.argv[2:]), each["file"])]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(any(list(pool.map(tidy, chosen))))


main()
