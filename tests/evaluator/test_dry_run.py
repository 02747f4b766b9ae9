import pytest
from samples import AFFINE, LAUNCH, LEAKY, LEAKY_CUDA, judge, kernel, leaky_task, task_of

from kernelkiln.evaluator import Fault
from kernelkiln.prompts.render import EXAMPLE
from kernelkiln.records import Kernel
from kernelkiln.tasks.kernel_reader import read_kernel


def around_launch(before="", launch=LAUNCH, after="return y"):
    return kernel(f"y = torch.empty_like(x)\n{before}\n{launch}\n{after}")


def test_the_prompts_example_is_right(without_gpu):
    assert "it matches the reference" in judge(without_gpu, read_kernel(EXAMPLE), task_of("2 * x")).reason


def test_what_launchers_ask_of_a_gpu_is_answered(without_gpu):
    questions = """
assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available() and x.get_device() == 0
assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132
assert x.data_ptr() % 16 == 0 and x.view(-1)[1:].data_ptr() % 16 == 4
with torch.cuda.device(x.device):
    made = [torch.zeros(4, device="cuda"), torch.empty(4, device=x.device), torch.ones(2).cuda()]
made += [torch.arange(3).to("cuda"), torch.tensor([1.0], device=torch.device("cuda:0")), x.new_zeros(1)]
assert all(tensor.is_cuda for tensor in made) and not torch.ones(1).is_cuda
assert kernels.blocks_per_sm("leaky", block=256) >= 1
"""
    assert judge(without_gpu, around_launch(questions)).reason.startswith("It builds")


@pytest.mark.parametrize(
    "line", ["float(x.max())", "x.tolist()", "x[x > 0]", "torch.cuda.current_stream().cuda_stream", "x.cpu()"]
)
def test_a_launcher_that_needs_real_tensors_is_not_blamed(without_gpu, line):
    verdict = judge(without_gpu, around_launch(line))
    assert verdict.status == "needs_gpu"
    assert verdict.emulated or (
        verdict.code == "incomplete_build" and verdict.reason.startswith("model.py needs a GPU")
    )


FAULTS = {
    "cuda": (kernel(cuda=LEAKY_CUDA.replace("0.1f", "slope")), "compile_error", 'kernel.cu(3): error: identifier'),
    "python": (kernel("return ("), "compile_error", "model.py, line 11: SyntaxError"),
    "name": (kernel("return nothing"), "crashed", "NameError: name 'nothing' is not defined\n  at model.py, line 11"),
    "count": (around_launch(launch=LAUNCH.replace("x, y,", "x,")), "crashed", "takes 3 arguments"),
    "dtype": (around_launch("x = x.half()"), "crashed", "Argument 1 of leaky is float32*, but got a torch.float16"),
    "host tensor": (around_launch("x = torch.ones(9)"), "crashed", "not on the GPU"),
    "block": (around_launch(launch=LAUNCH.replace("block=256", "block=2048")), "crashed", "block=(2048, 1, 1)"),
    "shape": (around_launch(after="return y[0]"), "incorrect", "is float32[129], but the reference gives"),
    "tuple": (around_launch(after="return (y,)"), "incorrect", "must return one tensor, not a tuple of 1"),
    "no launch": (kernel("return x * 1"), "rejected", "launched no kernel of its own"),
    "later shape": (around_launch("assert len(x) > 3"), "crashed", "At shape tiny: AssertionError"),
    "exit": (kernel("os._exit(0)"), "crashed", "exited with status 0"),
    "sys.exit": (kernel("raise SystemExit"), "crashed", "SystemExit"),
    "signal": (kernel("print('last output', flush=True); os.abort()"), "crashed", "SIGABRT. Its last output:"),
    "no class": (Kernel(files={"kernel.cu": "", "model.py": "x = 1"}), "rejected", "must define ModelNew"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_found_without_a_gpu(without_gpu, fault):
    faulty, status, text = FAULTS[fault]
    verdict = judge(without_gpu, faulty)
    assert verdict.status == status
    assert text in verdict.reason
    assert "kernelkiln-" not in verdict.reason  # the worker's folder


def test_a_launcher_that_hangs_times_out_and_the_next_is_unaffected(without_gpu):
    assert judge(without_gpu, kernel("time.sleep(30)"), timeout=0.5).status == "timeout"
    assert judge(without_gpu, kernel()).status == "needs_gpu"


def test_the_timeout_leaves_out_the_build(without_gpu):
    slow_to_build = kernel(cuda=f"#include <cub/block/block_radix_sort.cuh>\n{LEAKY_CUDA}")
    assert judge(without_gpu, slow_to_build, timeout=1).status == "needs_gpu"


def test_inspection_finds_inputs_state_and_outputs(without_gpu):
    facts = without_gpu.inspect(AFFINE).shapes["default"]
    assert list(map(str, facts.inputs)) == ["x: float32[7, 48]", "power = 2"]
    assert list(map(str, facts.outputs)) == ["float32[7, 48]", "int64[7]"]
    assert (facts.constructor_arguments, list(facts.state)) == ("[48]", ["gain"])
    assert facts.bytes_moved == 2 * 7 * 48 * 4 + 48 * 4 + 7 * 8


@pytest.mark.parametrize(
    ("task", "text"),
    [
        (
            leaky_task("import torch", "import torch, absent"),
            "have the task import it.\n  at task.py, line 1: import torch, absent",
        ),
        (leaky_task("[torch.rand(rows, cols)]", "torch.rand(3)"), "must return a list"),
        (leaky_task("torch.nn.functional.leaky_relu(x, 0.1)", "None"), "returns no tensor"),
        (task_of("x[x > 0.5]", "torch.rand(10**6)"), "shape of its output depends on its inputs' values"),
        (task_of("x / x.max().item()", "torch.rand(2**31)"), "needs more than the limit of 2 GB"),
        (LEAKY.model_copy(update={"domains": {"xx": "positive"}}), "Did you mean x?"),
    ],
)
def test_a_task_that_does_not_run_says_why(without_gpu, task, text):
    with pytest.raises(Fault) as caught:
        without_gpu.inspect(task)
    assert caught.value.status == "bad_task"
    assert text in caught.value.reason


def test_a_call_that_only_a_cuda_build_of_torch_has_is_no_crash(without_gpu):
    body = f"torch._C._cuda_getCurrentRawStream(0)\ny = torch.empty_like(x)\n{LAUNCH}\nreturn y"
    assert judge(without_gpu, kernel(body)).status == "needs_gpu"
