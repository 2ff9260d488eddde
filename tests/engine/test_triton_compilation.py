"""Each kernel compiles for each architecture, at the released sizes, with no spills and within shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.triton

MAX_SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
# All variants take over a minute for one architecture, so each variant is compiled for one, and each kernel for all.
CASES = [(capability, "bfloat16", index, len(MAX_SHARED_BYTES)) for index, capability in enumerate(MAX_SHARED_BYTES)]
CASES += [(86, "float16", 0, 11), (86, "float32", 1, 11)]


@pytest.mark.parametrize(("capability", "dtype", "shard_index", "shard_count"), CASES)
def test_kernels_compile_without_spills(capability, dtype, shard_index, shard_count):
    """In another process, because the interpreter replaces the compiler."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-m",
        "tests.engine.compile_kernels",
        *map(str, (capability, dtype, shard_index, shard_count)),
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {kernel["name"] for kernel in report["compiled"]} == set(report["defined"])
    assert not [kernel for kernel in report["compiled"] if kernel["stack_bytes"]]
    assert not [kernel for kernel in report["compiled"] if kernel["shared_bytes"] > MAX_SHARED_BYTES[capability]]
