import json
import shutil
import subprocess
from unittest import mock

import pytest
import torch
from exported import falls_back, on_stand_in_gpu
from library_kernels import dependent_kernel
from samples import AFFINE, LEAKY, OTHER_FORMS, REAL_RUN, kernel, module_kernel, stand_in_kernel

import kernelkiln
from kernelkiln import InputError
from kernelkiln.evaluator.tuning.launcher import with_settings
from kernelkiln.records import Kernel
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

CPU_EXTENSION = """
from torch.utils.cpp_extension import load_inline
from kernelkiln_task import cols

SOURCE = 'extern "C" int factor() { return 3; }'
library = load_inline("own", SOURCE, is_python_module=False, no_implicit_headers=True)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        import ctypes
        return x * ctypes.CDLL(library).factor() * cols
"""


def test_the_kernels_loader_accepts_its_folder(write):
    kernels = pytest.importorskip("kernels")
    variant = write(LEAKY, kernel(), formats="hf").formats["kernels"] / "build/torch-cuda"
    package, x = kernels.get_local_kernel(variant), torch.randn(64, 129)
    with pytest.warns(package.FallbackWarning):
        assert torch.equal(package.leaky.leaky(x), torch.nn.functional.leaky_relu(x, 0.1))
    (variant / "leaky/kernel.cu").write_text("")
    with pytest.raises(RuntimeError, match=r"kernel\.cu"):
        kernels.get_local_kernel(variant)


def test_a_contest_entry_reads_back_as_a_task_with_its_kernel_and_has_the_real_prompt(tmp_path):
    entry = kernelkiln.export(REAL_RUN, tmp_path / "out", "softmax", formats=["gpucodeforces"]).formats["gpucodeforces"]
    part = kernelkiln.open_run(REAL_RUN).task("softmax")
    assert read_task(entry / "softmax").source == part.task.source
    assert [seed.kernel.form for seed in read_task_seeds(entry / "softmax")] == ["module"]
    assert part.winner.prompt.user in (entry / "softmax/prompt.txt").read_text()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_native_winner_in_one_file_builds_with_its_tuned_values_and_prepares_itself(write, tmp_path):
    body = "kernels.launch(f\"f<{tune('n', 1, 2)}>\", x, self.packed, 1.5, grid=1, block=1)\nreturn x, x"
    members = """
    def __init__(self, cols):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(cols))
    def prepare(self):
        self.packed = self.gain * 1
    """
    cuda = '// A """ and a \\n stay.\n'
    cuda += "template <int N> __global__ void f(float* x, float* y, __half z) { *x = N * __half2float(z * z); }\n"
    candidate = kernel(body, cuda, arguments="x, power", members=members)
    candidate = Kernel(
        files=candidate.files
        | {"model.py": candidate.files["model.py"].replace("import Kernels", "import Kernels, tune")}
    )
    written = write(AFFINE, with_settings(candidate, {}, {((7, 48),): {"n": "2"}}), formats="kernelbench")

    def build(name, cpp, source, extra_cuda_cflags, **_):
        assert cuda in source and "#define KILN_KERNEL f<2>" in source
        (tmp_path / "own.cu").write_text(source)
        subprocess.run(["nvcc", "-c", *extra_cuda_cflags, "own.cu"], cwd=tmp_path, check=True)
        raise LookupError("built")

    with (
        mock.patch("torch.utils.cpp_extension.load_inline", build),
        mock.patch.multiple(torch.cuda, get_device_capability=lambda: (9, 0), current_device=int),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", int, create=True),
    ):
        exec((written.formats["kernelbench"] / "affine.py").read_text(), names := {})
        with pytest.raises(LookupError, match="built"):
            names["ModelNew"](48)(torch.ones(7, 48), 2)


def test_one_file_has_the_workspace_only_if_its_launcher_asks_for_one(write):
    for candidate, has_it in ((dependent_kernel(), True), (kernel(), False)):
        exec(
            (write(LEAKY, candidate, formats="kernelbench").formats["kernelbench"] / "leaky.py").read_text(),
            names := {},
        )
        assert hasattr(names["kernels"], "workspace") == has_it


def test_an_extension_prebuilt_in_the_package_needs_no_build(write):
    written = write(LEAKY, module_kernel(CPU_EXTENSION))
    assert len(list(written.folder.glob("*/leaky/libraries/*.so"))) == 1
    package = on_stand_in_gpu(written)
    with mock.patch("torch.utils.cpp_extension._jit_compile", side_effect=AssertionError):
        assert int(package.leaky.leaky(torch.ones(3, 5))[0, 0]) == 3 * 129
    package.gpu.stream, package.gpu.capturing = 7, True
    falls_back(package, lambda: package.leaky.leaky(torch.ones(3, 5)), "default stream")


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_are_written_with_the_names_that_they_rely_on(write, form):
    written = write(LEAKY, OTHER_FORMS[form], formats="kernelbench")
    file = written.formats["kernelbench"] / "leaky.py"
    with mock.patch("torch.utils.cpp_extension.load_inline", return_value=mock.Mock(["forward"])):
        exec(compile(file.read_text(), file, "exec"), names := {"__name__": "own"})
    assert issubclass(names["ModelNew"], torch.nn.Module)


def test_an_unknown_format_is_refused_with_the_nearest(write):
    with pytest.raises(InputError, match=r"no format 'kernelbnch'.*kernelbench"):
        write(LEAKY, stand_in_kernel(), formats="kernelbnch")


def test_the_kernels_format_lists_architectures_that_keep_no_gpu_out(write):
    archs = pytest.importorskip("kernels._internals.archs")
    metadata = write(LEAKY, kernel(), formats="kernels").formats["kernels"] / "build/torch-cuda/metadata.json"
    listed = json.loads(metadata.read_text())["backend"]["archs"]
    assert "9.0" in listed and all(archs._supports_cuda_capability(listed, gpu) for gpu in ((7, 5), (9, 0), (12, 0)))
