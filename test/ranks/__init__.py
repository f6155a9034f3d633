"""Programs that every rank of a job runs, and how tests launch them on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # the same, from Open MPI 5
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid the others
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "MPIEXEC_TIMEOUT": "900",  # so that a hang fails, and leaves no rank behind
}


def launch(count, *arguments, options=(), input="", **variables):
    """Run `python *arguments` on `count` ranks."""
    if not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs mpiexec and mpi4py")
    folder = Path(__file__).parents[1]
    paths = os.pathsep.join([str(folder.parent), str(folder), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": paths} | variables
    command = ["mpiexec", "-n", str(count), *options, sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, input=input, capture_output=True, text=True)


def succeed(count, *arguments, **keywords):
    """What the ranks print."""
    result = launch(count, *arguments, **keywords)
    assert result.returncode == 0, result.stderr
    return result.stdout
