"""The hccl backend, with every rank a process on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import npu_sim, run, run_code

RANKS = Path(__file__).with_name("ranks")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NPU_SIM_DEVICES": "2"}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(port, *arguments):
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return npu_sim("run", "--devices", "2", *launch, *arguments, env=LOOPBACK).stdout


@pytest.mark.parametrize("script", ["collectives.py", "fused_collectives.py", "training.py"])
def test_two_ranks(script, port):
    assert torchrun(port, "--nproc-per-node=npu", RANKS / script).count("finished") == 2


def test_what_torch_npu_refuses_and_adds(tmp_path):
    environment = {**LOOPBACK, "GLOO_SOCKET_IFNAME": ""}  # One machine needs no such setting.
    done = run(RANKS / "as_torch_npu.py", tmp_path / "store", env=environment)
    assert done.stdout.count("finished") == 2


def test_fused_ops_on_dtensors(tmp_path):
    done = run(RANKS / "sharded_ops.py", tmp_path / "store", env=LOOPBACK)
    assert done.stdout.count("finished") == 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_three_ranks_however_they_wait(nodes, port):
    environment = {**LOOPBACK, "NPU_SIM_DEVICES": "3"}
    done = run(RANKS / "completion.py", f"tcp://127.0.0.1:{port}", nodes, env=environment)
    assert done.stdout.count("finished") == 3


@pytest.mark.parametrize("runs", [6, pytest.param(40, marks=pytest.mark.slow)])
def test_a_short_script_exits_cleanly(runs, tmp_path):
    assert run(RANKS / "short_run.py", runs, tmp_path, env=LOOPBACK).stdout == f"{[0] * 2 * runs}\n"


def test_two_nodes(port):
    def node(rank):
        return torchrun(
            port, "--nnodes=2", f"--node-rank={rank}", RANKS / "training.py", "cpu:gloo,npu:hccl"
        )

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(node, (0, 1))) == ["rank 0 finished\n", "rank 1 finished\n"]


def test_a_dead_rank_gives_the_others_an_error(port):
    run_code(
        f"""
        import os, signal, pytest
        import torch.distributed as dist
        rank = int(os.fork() == 0)
        torch.npu.set_device(rank)
        dist.init_process_group("hccl", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
        with pytest.raises(RuntimeError, match="peer|[Cc]onnection"):
            dist.all_reduce(torch.ones(4, device="npu"))
        """,
        env=LOOPBACK,
    )
