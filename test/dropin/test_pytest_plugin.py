"""`pytest --npu-soc` and `--npu-check`, on a library's suite."""

import random
import re
from xml.etree import ElementTree

import pytest

from support import run, write

OLD, NEW = "Ascend910A", "Ascend950"

LIBRARY = """
import functools, torch, torch_npu
cached_name = functools.cache(torch.npu.get_device_name)
HAS_BF16 = torch.npu.is_bf16_supported()
DTYPES = ["float16", "bfloat16"][: 1 + HAS_BF16]

def overflow():
    return torch.tensor(12.0).half().npu().exp().item()

def to_bf16():
    return torch.ones(1).npu().bfloat16()
"""

SUITE = '''
"""
>>> overflow()
inf
"""
import os, unittest, warnings
import pytest, torch
from library import DTYPES, HAS_BF16, overflow

@pytest.fixture(scope="session")
def largest(npu_soc):
    return overflow()

def test_wide_fixture(largest):
    assert largest == 65504

@pytest.mark.skipif(not torch.npu.is_bf16_supported(), reason="needs bf16")
def test_skip_at_import(record_property):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        record_property("unpicklable", lambda: 0)
    warnings.warn("from a test")

@pytest.mark.parametrize("dtype", DTYPES)
def test_mode(npu_soc, dtype):
    assert npu_soc == torch.npu.get_device_name() and os.environ["NPU_SIM_SOC"] in npu_soc
    assert not torch.npu.utils.npu_check_overflow(0.0)
    assert overflow() == {"Ascend910A": 65504, "Ascend950": float("inf")}[npu_soc]

@pytest.mark.npu_soc("A5", "Ascend910B1")
def test_marker():
    assert HAS_BF16

@pytest.mark.parametrize("other", ["Ascend910A"])
def test_named_after_a_chip(other):
    pass

class Classic(unittest.IsolatedAsyncioTestCase):
    async def test_saturates(self):
        self.assertEqual(overflow(), 65504)

def test_left_out():
    assert False
'''

VERDICTS = {
    OLD: {
        f"test_library[{OLD}]": "failure",
        f"test_wide_fixture[{OLD}]": "passed",
        f"test_skip_at_import[{OLD}]": "skipped",
        f"test_mode[{OLD}-float16]": "passed",
        f"test_marker[{OLD}]": "skipped",
        f"test_named_after_a_chip[{OLD}-{OLD}]": "passed",
        f"test_saturates[{OLD}]": "passed",
    },
    NEW: {
        f"test_library[{NEW}]": "passed",
        f"test_wide_fixture[{NEW}]": "failure",
        f"test_skip_at_import[{NEW}]": "passed",
        f"test_mode[{NEW}-float16]": "passed",
        f"test_mode[{NEW}-bfloat16]": "passed",
        f"test_marker[{NEW}]": "passed",
        f"test_named_after_a_chip[{NEW}-{OLD}]": "passed",
        f"test_saturates[{NEW}]": "failure",
    },
}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "library.py", LIBRARY)
    write(tmp_path / "test_library.py", SUITE)
    return tmp_path


def run_pytest(project, *options, status=1):
    """The output, and each test's verdict according to --junitxml."""
    options = ["--strict-markers", "--junitxml=report.xml", *options]
    output = run("-m", "pytest", *options, cwd=project, status=status).stdout
    verdicts = {}
    for case in ElementTree.parse(project / "report.xml").iter("testcase"):
        tags = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        verdicts[case.get("name")] = tags[0] if tags else "passed"
    return output, verdicts


def test_each_chip_gets_its_own_verdicts(project):
    options = ["--doctest-modules", "-k", "not left_out"]
    both = VERDICTS[OLD] | VERDICTS[NEW]
    assert run_pytest(project, f"--npu-soc={NEW},{OLD}", "-n1", *options)[1] == both
    output, verdicts = run_pytest(project, "--npu-soc", "910A, 950", *options)
    assert verdicts == both
    assert "3 failed, 10 passed, 2 skipped, 2 deselected, 2 warnings" in output
    assert f"_ Classic.test_saturates[{NEW}] _" in output

    # With no failure left on the first chip, --lf runs nothing there.
    output, verdicts = run_pytest(project, "--npu-soc=910A,950", "--lf", "-x")
    assert verdicts == {f"test_wide_fixture[{NEW}]": "failure"}


PROBES = ["torch.npu.is_bf16_supported()", "overflow() == 65504", "'B4' in cached_name()"]
CASES = [
    "at_import_{n} = {probe}\ndef test_{n}(): assert at_import_{n}",
    "@pytest.mark.{mark}({probe}, reason='')\ndef test_{n}(): assert {other}",
    "@pytest.mark.parametrize('x', [{probe}])\ndef test_{n}(x): assert x",
    "@pytest.fixture(scope='{scope}')\ndef f_{n}(): return {probe}\n"
    "def test_{n}(f_{n}): assert f_{n}\ndef test_{n}_again(f_{n}): assert f_{n} == ({other})",
    "def test_{n}(subtests):\n    with subtests.test(): assert {probe}",
    "def test_{n}(from_conftest): assert from_conftest == ({probe})",
    "@unittest.skipIf({other}, '')\nclass Test{n}(unittest.TestCase):\n"
    "    @classmethod\n    def setUpClass(cls): cls.x = {probe}\n"
    "    def test(self): assert self.x and not vars(self).get('used'); self.used = True",
]
HEADER = "import unittest, pytest, torch\nfrom library import cached_name, overflow\n"


def write_random_suite(project, rng):
    fixture = f"x = {rng.choice(PROBES)}\n@pytest.fixture\ndef from_conftest(): return x"
    write(project / "conftest.py", HEADER + fixture)
    for file in ("test_library.py", "test_more.py"):
        cases = [
            case.format(
                n=n,
                probe=rng.choice(PROBES),
                other=rng.choice(PROBES),
                mark=rng.choice(["skipif", "xfail"]),
                scope=rng.choice(["function", "class", "module", "package", "session"]),
            )
            for n, case in enumerate(rng.sample(CASES * 3, len(CASES) * 3))
        ]
        write(project / file, HEADER + "\n".join(cases))


def printed_verdicts(project, chips, *options):
    command = ["-m", "pytest", "-v", "-rA", "--tb=no", f"--npu-soc={','.join(chips)}", *options]
    output = run(*command, cwd=project, status=1).stdout
    in_progress = re.findall(r"^(\S+::\S+) ([A-Z]+)", output, re.MULTILINE)
    in_summary = re.findall(r"^([A-Z]+) (\S+::\S+)", output, re.MULTILINE)
    return dict(in_progress) | {nodeid: verdict for verdict, nodeid in in_summary}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_each_chip_gets_the_verdicts_of_a_run_on_it_alone(project, seed):
    rng = random.Random(seed)
    write_random_suite(project, rng)
    chips = [OLD, "Ascend910B4-1", "Ascend910B4"][: 2 + seed // 2]  # One name holds another.
    rng.shuffle(chips)
    options = ["--npu-check"] * (seed % 2)
    alone = {}
    for chip in chips:
        alone |= printed_verdicts(project, [chip], *options)
    assert len(alone) == len(chips) * 48
    assert {"PASSED", "FAILED", "SKIPPED"} <= set(alone.values())
    assert printed_verdicts(project, chips, *options) == alone
    some = dict(rng.sample(sorted(alone.items()), 40))
    assert printed_verdicts(project, chips[::-1], *options, *some) == some


def test_printed_ids_select_their_tests(project):
    names = [f"Classic::test_saturates[{NEW}]", f"test_named_after_a_chip[{NEW}-{OLD}]"]
    ids = [f"test_library.py::{name}" for name in [*names, f"test_marker[{OLD}]"]]
    output, _ = run_pytest(project, "--npu-soc=950,910A", "--collect-only", "-q", *ids, status=0)
    assert re.findall(r"^test_library.*", output, re.MULTILINE) == ids
    assert "3 tests collected" in output


def test_one_chips_trouble_leaves_the_others_verdicts(project):
    write(project / "test_library.py", "import library\nlibrary.to_bf16()")
    write(project / "test_crash.py", "import os\ndef test_ok(): pass\ndef test_exit(): os._exit(0)")
    output, verdicts = run_pytest(project, "--npu-soc=950,910A", status=2)
    assert verdicts == {
        f"test_ok[{NEW}]": "passed",
        f"test_exit[{NEW}]": "failure",
        "test_library": "error",
    }
    assert f"On {OLD}:" in output


CHECKED = """
import unittest
import pytest, torch
from library import overflow, to_bf16

@pytest.fixture(scope="module")
def shared():
    overflow()

@pytest.fixture
def before():
    overflow()

@pytest.fixture
def after():
    yield
    overflow()

def test_body(): overflow()
def test_setup(before): pass
def test_teardown(after): pass
def test_first_user(shared): pass
def test_second_user(shared): pass
def test_cpu_only(): torch.tensor(12.0).half().exp()

def test_fetches_it_late(request): request.getfixturevalue("shared")

class TestOverride:
    @pytest.fixture(scope="class")
    def shared(self, shared): pass
    def test_override(self, shared): pass

def test_uncaught_refusal(): to_bf16()

def test_expects_refusal():
    with pytest.raises(RuntimeError):
        to_bf16()

def test_fallback():
    try:
        x = to_bf16()
    except RuntimeError:
        pytest.skip("no bf16")
    assert x.dtype == torch.float16

class Classic(unittest.TestCase):
    @classmethod
    def setUpClass(cls): overflow()
    def test_classic(self): pass
    def test_classic_again(self): pass
"""


@pytest.mark.parametrize("stops", [False, True])
def test_check_fails_tests_with_findings(project, stops):
    write(project / "test_library.py", CHECKED)
    write(project / "conftest.py", "import torch_npu")
    option = "--npu-stop-at-refusal" if stops else "--npu-check"
    output, verdicts = run_pytest(project, "--npu-soc=910A", option)
    assert {name.removesuffix(f"[{OLD}]"): each for name, each in verdicts.items()} == {
        "test_body": "failure",
        "test_setup": "failure",
        "test_teardown": "error",
        "test_first_user": "failure",
        "test_second_user": "failure",
        "test_cpu_only": "passed",
        "test_fetches_it_late": "failure",
        "test_override": "failure",
        "test_uncaught_refusal": "failure",
        "test_expects_refusal": "passed" if stops else "failure",
        "test_fallback": "skipped" if stops else "failure",
        "test_classic": "failure",
        "test_classic_again": "failure",
    }
    assert "library.py:7: overflow: exp made Inf or NaN" in output
    departures = re.findall(r"^The run left the chip's path at \S+library.py:10", output, re.M)
    assert bool(departures) != stops


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--npu-soc=V100"], "--npu-soc='V100' must be one of"),
        (["--npu-soc=A2,A3", "--stepwise"], "give --npu-soc a single chip"),
    ],
)
def test_bad_options(project, options, message):
    assert message in run("-m", "pytest", *options, cwd=project, status=4).stderr


def test_plain_pytest_is_untouched(tmp_path):
    write(
        tmp_path / "test_plain.py",
        """
        import importlib.util, sys
        def test_plain():
            assert "torch" not in sys.modules and importlib.util.find_spec("torch_npu") is None
        """,
    )
    assert "1 passed" in run("-m", "pytest", cwd=tmp_path).stdout
