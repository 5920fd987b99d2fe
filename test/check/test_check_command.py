"""`npu-sim check`."""

import html.parser
import json
import signal
import subprocess
import sys

import pytest

from support import npu_sim, write

HOSTILE = """
import torch
model = torch.nn.ModuleDict({"<img src=x>[red]": torch.nn.Linear(1, 1)}).half().npu()
model.forward = lambda x: model["<img src=x>[red]"](x).abs().add(12).exp()  # </code><script>\x1b[2J
model(torch.ones(1).half().npu())
torch.ones(1).npu().bfloat16()
"""


def check(tmp_path, source, *options, status):
    script, report = write(tmp_path / "train.py", source), tmp_path / "report.json"
    done = npu_sim("check", "--json", report, *options, script, status=status, cwd=tmp_path)
    assert ("Traceback" in done.stderr) == ("raise " in source), done.stderr
    return done.stdout, json.loads(report.read_text())


def test_two_chips_in_every_format(tmp_path):
    page = tmp_path / "report.html"
    options = ["--soc", "910A", "--soc", "950", "--html", page]
    text, data = check(tmp_path, HOSTILE, *options, status=1)
    kinds = {run["chip"]: [f["kind"] for f in run["findings"]] for run in data["runs"]}
    assert kinds == {"Ascend910A": ["overflow", "refused"], "Ascend950": ["overflow"]}
    assert [line.split() for line in text.splitlines() if line.strip()][:2] == [
        ["Ascend910A", "Ascend950"],
        ["overflow", "1", "1"],
    ]
    assert 'train.py:3  model.forward = lambda x: model["<img src=x>[red]"]' in text
    assert "\x1b" not in text
    assert text.count("The run left the chip's path at train.py:5") == 1
    assert page.read_text().count("path at train.py:5") == 1
    old, new = (run["left_chip_path"] for run in data["runs"])
    assert (old["op"], old["location"]["line"], new) == ("cast", 5, None)

    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(page.read_text())
    assert "polyline" in tags
    assert not {"script", "img", "link"} & set(tags)


def test_clean_run(tmp_path):
    text, data = check(tmp_path, "import torch; torch.ones(256).npu()", "--memory=1MiB", status=0)
    assert "Ascend950: no findings\nPeak memory: 1 KiB of 1 MiB" in text
    assert data["exit_status"] == 0


def test_run_without_a_device_op_does_not_pass(tmp_path):
    source = "import torch; torch.npu.set_device(0); torch.ones(1).exp()"
    text, data = check(tmp_path, source, status=2)
    assert "Ascend950: nothing was checked, because no op ran on the device" in text
    assert (data["runs"][0]["program_status"], data["runs"][0]["used_device"]) == (0, False)


def test_process_that_ends_abruptly_has_still_used_the_device(tmp_path):
    source = "import os, torch; torch.ones(1).npu(); os._exit(0)"
    assert check(tmp_path, source, status=0)[1]["runs"][0]["used_device"]


def test_stop_at_refusal_takes_the_chips_branch(tmp_path):
    source = """
        import torch
        try:
            torch.ones(1).npu().bfloat16()
        except RuntimeError:
            torch.tensor(12.0).half().npu().exp()
        """
    text, data = check(tmp_path, source, "--soc=910A", "--stop-at-refusal", status=1)
    (run,) = data["runs"]
    found = [(f["kind"], f["raised"]) for f in run["findings"]]
    assert found == [("refused", True), ("overflow", False)]
    assert run["left_chip_path"] is None
    assert "left the chip's path" not in text


OVERFLOW = "import os, torch\ntorch.tensor(12.0).half().npu().exp()\n"


@pytest.mark.parametrize("ending", ["raise KeyError", "os.kill(os.getpid(), 9)"])
def test_failed_script_still_gets_its_report(ending, tmp_path):
    text, data = check(tmp_path, OVERFLOW + ending, status=2)
    assert "1 finding before the program" in text
    assert data["runs"][0]["findings"][0]["location"]["line"] == 2


def test_interrupted_script_still_gets_its_report(tmp_path):
    script = write(
        tmp_path / "train.py", OVERFLOW + "print(flush=True)\nwhile True: torch.ones(9).npu() * 2"
    )
    command = [sys.executable, "-m", "npu_sim_tools", "check", "--soc=A2,A3", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        text = process.communicate(timeout=60)[0]
    assert process.returncode == 2
    assert "Ascend910B3: 1 finding before the program was interrupted" in text


def test_child_processes_and_ranks_are_included(tmp_path):
    source = """
        import multiprocessing, os, torch, torch.distributed as dist

        def work(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.npu.set_device(rank)
            dist.init_process_group("hccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            weight, scaler = torch.ones(1).npu().requires_grad_(), torch.amp.GradScaler("npu")
            scaler.scale(weight).backward()
            scaler.step(torch.optim.SGD([weight]))
            scaler.update()
            for _ in range(5):
                (weight - 2).log()
            dist.barrier()

        def forked_too_late():
            model = torch.nn.Identity()
            model(model(torch.ones(1)))
            try:
                torch.ones(1).npu()
            except RuntimeError as error:
                print(error)

        if __name__ == "__main__":
            for rank, method in enumerate(["fork", "spawn"]):
                multiprocessing.get_context(method).Process(target=work, args=[rank]).start()
            torch.zeros(1).npu().reciprocal()
            multiprocessing.get_context("fork").Process(target=forked_too_late).start()
        """
    text, data = check(tmp_path, source, "--soc=910A", "--devices=2", status=1)
    assert "Cannot re-initialize NPU in forked subprocess" in text
    found = {f["op"]: f["count"] for f in data["runs"][0]["findings"]}
    assert found == {"reciprocal": 1, "GradScaler.update": 2, "log": 10}
