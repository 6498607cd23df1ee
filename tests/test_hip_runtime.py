"""A real HIP runtime on a machine with no AMD GPU, such as Debian's ``libamdhip64-5``."""

import ctypes.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not ctypes.util.find_library("amdhip64"), reason="needs libamdhip64"),
    pytest.mark.skipif(Path("/dev/kfd").exists(), reason="needs a machine with no AMD GPU"),
]

NO_GPU = r"HIP \d\.\d+ at \S*libamdhip64\S* found no usable AMD GPU"
CONVOLVE = """
import anymamba, numpy
ones = numpy.ones((1, 1, 3), "float32")
print(anymamba.causal_conv1d_fn(ones, ones[0]).tolist())
"""


def python(*arguments, **variables):
    ignored = ("ANYMAMBA_HOST_BACKEND", "ROCM_PATH", "HIP_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_the_cpu_path_works_with_the_runtime_loaded():
    load = f"import ctypes; ctypes.CDLL({ctypes.util.find_library('amdhip64')!r}).hipInit(0)"
    assert json.loads(python("-c", load + CONVOLVE).stdout) == [[[1, 2, 3]]]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["-c", CONVOLVE], {"ANYMAMBA_HOST_BACKEND": "hip"}),
        (["-m", "anymamba", "selftest", "--backend", "hip"], {}),
    ],
    ids=["operator", "selftest"],
)
def test_asking_for_hip_fails_plainly(arguments, variables):
    result = python(*arguments, **variables)
    assert result.returncode == 1
    assert re.search(NO_GPU, result.stderr)


def test_doctor_says_so():
    assert re.search(NO_GPU, python("-m", "anymamba", "doctor").stdout)
