"""`npu-sim check` as a process: input, signals and report files. No program here imports torch."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import zlib

import pytest

from support import npu_sim, write

CHECK = [sys.executable, "-m", "npu_sim_tools", "check"]


@pytest.fixture
def on_two_chips(tmp_path):
    """Runs a line that makes `x`, and gives each chip's value."""

    def run(line, **options):
        script = write(tmp_path / "read.py", f"import os, sys, zlib\n{line}\nprint('got', x)")
        output = npu_sim("check", "--soc=950,910A", script, status=2, **options).stdout
        return [each[4:] for each in output.splitlines() if each.startswith("got ")]

    return run


def test_each_chip_gets_a_pipe_whole(on_two_chips):
    text = "".join(map(str, range(10**6)))
    read = "x = zlib.crc32(sys.stdin.buffer.read())"
    assert on_two_chips(read, input=text) == [str(zlib.crc32(text.encode()))] * 2
    first_reads_less = "x = len(sys.stdin.read(1 if '950' in os.environ['NPU_SIM_SOC'] else -1))"
    assert on_two_chips(first_reads_less, input=text) == ["1", str(len(text))]


def test_pipe_that_never_closes(on_two_chips):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as source:
        assert on_two_chips("x = 0", stdin=stdin) == ["0", "0"]
        source.write(b"12\n")
        assert on_two_chips("x = input()", stdin=stdin) == ["12", "12"]


def test_each_chip_gets_a_file_from_where_it_stood(on_two_chips, tmp_path):
    with write(tmp_path / "input", "skipped 12").open("rb", buffering=0) as stdin:
        stdin.seek(8)
        assert on_two_chips("x = input()", stdin=stdin) == ["12", "12"]


def test_terminal_and_closed_input_stay_what_they_are(on_two_chips):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"1\n2\n")
        assert on_two_chips("x = os.isatty(0) and input()", stdin=stdin) == ["1", "2"]
    assert on_two_chips("x = sys.stdin", preexec_fn=lambda: os.close(0)) == ["None", "None"]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGQUIT", "SIGUSR1", "SIGKILL"])
def test_signal_leaves_nothing_running(name, tmp_path):
    # Nothing can act for a checker that was killed outright but the kernel, on its own child.
    fork = "os.fork()" if name != "SIGKILL" else ""
    source = f"import os, time\n{fork}\nprint(flush=True)\ntime.sleep(100)"
    command = [*CHECK, "--json=report.json", write(tmp_path / "wait.py", source)]
    alive, held_by_program = os.pipe()
    with open(alive, "rb", buffering=0) as output:
        process = subprocess.Popen(
            command,
            stdout=held_by_program,
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        os.close(held_by_program)
        for _ in range(1 + bool(fork)):
            output.readline()
        process.send_signal(getattr(signal, name))
        process.wait(60)
        while select.select([output], [], [], 30)[0] and output.read(4096):
            pass
        assert select.select([output], [], [], 0)[0], "a process still holds the pipe"
    if name != "SIGKILL":
        report = json.loads((tmp_path / "report.json").read_text())
        assert process.returncode == report["exit_status"] == 2
        assert report["runs"][0]["program_status"] == -getattr(signal, name)


@pytest.mark.parametrize(
    "options",
    [
        ["--json=missing/report"],
        ["--json=mark.py/report"],
        ["--html=/dev/full"],
        ["--html=" + "x" * 300],
        ["--json=report", "--html=."],
        ["--json=report", "--html=./report"],
    ],
)
def test_report_that_cannot_be_written_is_refused_first(options, tmp_path):
    script = write(tmp_path / "mark.py", "open('ran', 'w')")
    error = npu_sim("check", *options, script, cwd=tmp_path, status=2).stderr
    assert "cannot write the report to" in error or "name the same file" in error
    assert os.listdir(tmp_path) == ["mark.py"]


def test_late_failure_to_write_keeps_the_other_reports(tmp_path):
    script = write(tmp_path / "idle.py", "import os; os.mkdir('page')")
    done = npu_sim("check", "--html=page", "--json=data", script, cwd=tmp_path, status=2)
    assert "cannot write the report to 'page': Is a directory" in done.stderr
    assert "Ascend950: nothing was checked" in done.stdout
    assert json.loads((tmp_path / "data").read_text())["exit_status"] == 2


def test_reader_that_has_left_does_not_change_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as gone:
        command = [*CHECK, write(tmp_path / "fail.py", "exit(3)")]
        assert subprocess.run(command, stdout=gone, stderr=gone, check=False).returncode == 2
