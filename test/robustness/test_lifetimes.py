"""Threads, forks, exits and interrupts."""

import contextlib
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import assert_near, npu, run, run_code
from torch_npu_sim import trace, use_chip


@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("chip", ["Ascend950", "Ascend910A"])
def test_eight_threads_on_two_cards(chip):
    def train(seed, device):
        x = torch.randn(300, 200, generator=torch.Generator().manual_seed(seed)).to(device)
        weight = torch.zeros(200, 4, device=device, requires_grad=True)
        for _ in range(30):
            (grad,) = torch.autograd.grad((x @ weight - x.amax(1, True)).square().mean(), weight)
            weight.data.sub_(grad.clamp(-1, 1), alpha=0.1)
        torch.full((seed + 1,), 12.0, dtype=torch.float16, device=device).exp()
        return weight.detach()

    with use_chip(chip, strict=False), trace() as t, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(train, range(8), ["npu:0", "npu:1"] * 4))
    assert_near(results, [train(seed, "cpu") for seed in range(8)])
    assert [finding.count for finding in t.findings] == [8]


def test_backward_follows_the_chip_of_the_moment():
    x = npu([1]).requires_grad_()
    inner = x * 300
    y = inner * 300
    assert torch.autograd.grad(y, x, retain_graph=True)[0].item() == torch.inf
    with contextlib.ExitStack() as stack:
        inner.register_hook(lambda grad: stack.enter_context(use_chip("910A")))
        assert torch.autograd.grad(y, x)[0].item() == 65504


def test_fork_while_other_threads_allocate():
    run_code(
        """
        import os, threading
        torch.set_num_threads(1)  # GNU OpenMP does not survive a fork, with or without us.
        x, running = torch.arange(2.0**16, device="npu"), True
        def churn():
            while running:
                torch.empty(2**18, device="npu"), torch.empty(9, pin_memory=True)
        threads = [threading.Thread(target=churn, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(30):
            if os.fork() == 0:
                del x  # Freeing takes the allocator's locks, which another thread may have held.
                os._exit(int(torch.arange(2.0**16).max().item() != 65535))
            assert os.wait()[1] == 0
        running = False
        for thread in threads:
            thread.join()
        assert x.max().item() == 65535
        """
    )


def test_a_forked_child_cannot_use_the_device():
    run_code(
        """
        import os, pytest
        x = torch.ones(4, device="npu")
        message = "Cannot re-initialize NPU in forked subprocess"
        if os.fork() == 0:
            for use in (x.exp, x.cpu, x.tolist, torch.ones(1).npu, torch.npu.synchronize):
                with pytest.raises(RuntimeError, match=message):
                    use()
            os._exit(0)
        assert os.wait()[1] == 0
        with pytest.raises(RuntimeError, match=message):
            workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 20}
            list(torch.utils.data.DataLoader(x, batch_size=2, **workers))
        """
    )


def test_spawn_after_init(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        "import multiprocessing, torch, torch_npu_sim\n"
        "def double(n): return (torch.tensor(n).npu() * 2).item()\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        assert pool.apply(double, [double(1)]) == 4\n"
    )
    run(script)


def test_tensors_and_threads_that_outlive_the_interpreter():
    done = run_code(
        """
        import builtins, ctypes, threading
        x = torch.ones(2**20, device="npu", requires_grad=True)
        builtins.kept = [x.exp(), torch.ones(9).pin_memory(), torch.Generator("npu")]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(x))
        builtins.open_blocks = [torch_npu_sim.use_chip("910A"), torch_npu_sim.trace()]
        for block in open_blocks:
            block.__enter__()
        class Late:
            def __del__(self, x=x.detach()):
                print((x * 2).max().item())
        late = Late()
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        """
    )
    assert (done.stdout, done.stderr) == ("2.0\n", "")


@pytest.mark.parametrize("block", ["use_chip('950')", "trace()"])
def test_ctrl_c_stops_a_long_run(block):
    code = f"""if True:
        import signal, torch, torch_npu_sim
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        x = torch.full((64, 64), 300.0, dtype=torch.float16, device="npu", requires_grad=True)
        try:
            with torch_npu_sim.{block}:
                print(flush=True)
                while True:
                    (x @ x).max().backward()
        except KeyboardInterrupt:
            print(x.max().item())
        """
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True
    ) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == ("300.0\n", 0)
