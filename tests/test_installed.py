import os
import subprocess
import sys
import zipfile

import pytest
from samples import CHECKOUT

MAIN_JOB = """
import kernelkiln
run = kernelkiln.run("softmax", "run", model="recorded", attempts=1)
print(kernelkiln.__file__, *(attempt.status for attempt in run.attempts))
"""


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_the_main_job_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = set(archive.namelist())
    files = (file for file in CHECKOUT.glob("kernelkiln/**/*") if file.is_file() and file.suffix != ".pyc")
    assert {file.relative_to(CHECKOUT).as_posix() for file in files} <= packed

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", MAIN_JOB], cwd=tmp_path, env=environment, text=True)
    assert printed.split() == [str(tmp_path / "site/kernelkiln/__init__.py"), "needs_gpu", "needs_gpu"]
