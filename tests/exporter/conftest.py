import contextlib
import functools

import pytest
from exported import export_of, on_stand_in_gpu


@pytest.fixture(autouse=True)
def exports_without_a_gpu(request, monkeypatch, without_gpu):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(without_gpu))


@pytest.fixture
def write(tmp_path, without_gpu):
    """Exports a kernel as a task's winner."""
    return functools.partial(export_of, tmp_path, without_gpu)


@pytest.fixture
def package_of(write):
    return lambda *given, **options: on_stand_in_gpu(write(*given, **options))
