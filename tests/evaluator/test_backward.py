import pytest
import torch
from samples import GAIN, GAIN_CONSTRUCTOR, autograd_kernel, gain_kernel, judge, stand_in_kernel, task_of

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.backward import Autograd
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.evaluator.task_source import load_task
from kernelkiln.prompts.render import PromptContext, PromptRenderer
from kernelkiln.records import Kernel, SizeRange
from kernelkiln.tasks.task_reader import read_task, read_task_seeds


def test_both_passes_are_checked_and_timed(on_stand_in):
    verdict = judge(on_stand_in, gain_kernel(), GAIN)
    assert verdict.status == "passed", verdict.reason
    assert [result.shape for result in verdict.results] == ["default", "default, backward"]
    assert set(verdict.results[1].baselines_us) == {"eager", "compile", "tuned"} and not verdict.lacks


@pytest.mark.parametrize(
    ("options", "status", "phrase"),
    [
        ({"backward": "return grad_output * 1, (grad_output * (x + 0.5)).sum(0)"}, "incorrect", "gradient of x"),
        (
            {"backward": "return grad_output * self.gain, (grad_output * x).sum(0)"},
            "incorrect",
            "of self.gain is wrong",
        ),
        ({"backward": "return self.gain.expand_as(x) + 0, (x + 0.5).sum(0)"}, "incorrect", "gradient of x is wrong"),
        ({"backward": "return grad_output * self.gain"}, "incorrect", "gradients of x, self.gain, and returned 1"),
        ({"backward": "return grad_output * self.gain, None"}, "incorrect", "gradient of self.gain is missing"),
        (
            {"backward": "own = (grad_output * (x + 0.5)).sum(0)\nreturn grad_output.mul_(self.gain), own"},
            "rejected",
            "changed its input grad_output",
        ),
        ({"asks_for": "y"}, "rejected", "asks for y. After the output's gradient it can have: x, output"),
        (
            {
                "forward": "self.kept = x + 0.5\nreturn self.kept * self.gain",
                "backward": "return grad_output * self.gain, (grad_output * self.kept).sum(0)",
            },
            "crashed",
            "no attribute 'kept'",
        ),
    ],
)
def test_a_faulty_backward_is_refused(on_stand_in, options, status, phrase):
    verdict = judge(on_stand_in, gain_kernel(**options), GAIN)
    assert (verdict.status, "default, backward" in verdict.reason, phrase in verdict.reason) == (status, True, True)


def test_a_backward_must_launch_a_kernel(on_stand_in):
    method = "def backward(self, dy, x):\n    return dy * self.gain, (dy * (x + 0.5)).sum(0)\n"
    verdict = judge(on_stand_in, gain_kernel(None, members=GAIN_CONSTRUCTOR + method), GAIN)
    assert verdict.status == "rejected" and "backward launched no kernel" in verdict.reason


def test_a_forward_only_kernel_passes_with_a_mark(on_stand_in):
    verdict = judge(on_stand_in, gain_kernel(None), GAIN)
    assert (verdict.status, verdict.lacks, len(verdict.results)) == ("passed", "backward", 2)
    assert "no backward" in verdict.marks


@pytest.mark.parametrize(("factor", "status"), [("1", "passed"), ("1.01", "incorrect")])
def test_an_autograd_function_is_judged_too_under_other_names(on_stand_in, factor, status):
    verdict = judge(on_stand_in, autograd_kernel("scale", factor), GAIN)
    assert verdict.status == status, verdict.reason
    assert verdict.renamed == ((("gain", "scale"),) if status == "passed" else ())


def test_only_outputs_and_inputs_with_a_gradient_take_part(on_stand_in):
    inputs = "torch.rand(5, 9, requires_grad=True), torch.rand(5, 9), 3"
    task = task_of("x.argmax(1), x * output * n", inputs, "x, output, n").with_backward()
    facts = on_stand_in.inspect(task).shapes["default, backward"]
    assert [given.name for given in facts.inputs] == ["x", "output", "n", "grad_output[1]", "result[0]", "result[1]"]
    assert facts.backward.of == ("x",) and facts.bytes_moved == 4 * 5 * 9 * 4
    method = """
    def backward(self, grads, n, result, output):
        assert grads[0] is None and len(result) == 2
        kernels.launch("idle", grid=1, block=1)
        return grads[1] * output * n
    """
    own = stand_in_kernel("return x.argmax(1), x * output * n", arguments="x, output, n", members=method)
    assert judge(on_stand_in, own, task).status == "passed"


@pytest.mark.parametrize(
    ("expression", "phrase"), [("x.argmax(1)", "has no gradient"), ("x.relu_()", "changes x, an input")]
)
def test_a_task_that_can_have_no_backward_says_so(without_gpu, expression, phrase):
    with pytest.raises(Fault, match=phrase):
        without_gpu.inspect(task_of(expression).with_backward())


def test_ranges_and_scales_cover_both_passes_alike(without_gpu):
    facts = without_gpu.inspect(GAIN.model_copy(update={"ranges": {"rows": SizeRange(min=1, max=9)}}))
    forward, backward = ([case.shape.sizes for case in facts.in_range if case.shape.backward == b] for b in (0, 1))
    assert forward == backward and len(forward) >= 8
    scaled = without_gpu.scale(read_task("softmax").as_set({"scale": 0.25}))
    assert [shape.sizes for shape in scaled.shapes[:4]] == [shape.sizes for shape in scaled.shapes[4:]]
    assert scaled.shapes[0].sizes["rows"] == 4096 and scaled.as_requested.shapes == read_task("softmax").shapes


@pytest.mark.parametrize(("layer", "has_modes"), [("Linear(129, 3)", False), ("Dropout()", True)])
def test_only_a_layer_that_reads_its_mode_has_modes(without_gpu, layer, has_modes):
    task = task_of("self.layers(x)", constructor=f"self.layers = nn.Sequential(nn.{layer})")
    assert without_gpu.inspect(task).shapes["default"].has_modes == has_modes


def test_the_prompt_asks_for_a_backward_only_where_the_task_does(without_gpu):
    def prompt(task):
        return (
            PromptRenderer().render(PromptContext("propose", task, without_gpu.inspect(task), known_gpu("H100"))).user
        )

    assert "def backward(self, grad_output, x, output)" in prompt(GAIN) and "order: x, self.gain." in prompt(GAIN)
    assert "backward" not in prompt(GAIN.with_backward(False))


def test_emulation_finds_a_wrong_gradient(without_gpu):
    (seed,) = read_task_seeds("softmax")
    files = seed.kernel.files | {"kernel.cu": seed.kernel.files["kernel.cu"].replace("] - dot)", "] + dot)")}
    verdict = judge(without_gpu, Kernel(files=files), read_task("softmax"))
    assert verdict.status == "incorrect" and "tiny, backward" in verdict.reason and "gradient of x" in verdict.reason


def test_a_compiled_baseline_gives_the_gradients_of_the_module_inside_it(without_gpu):
    model, x, dy = load_task(GAIN, GAIN.shapes[0], torch.device("cpu")).Model(48), *torch.randn(2, 7, 48)
    wanted = without_gpu.inspect(GAIN).shapes["default, backward"].backward
    call = Autograd(model, torch.compile(model, backend="aot_eager"), wanted).after_forward([x, dy, None]).run
    torch.testing.assert_close(call(), (dy * model.gain, (dy * (x + 0.5)).sum(0)))


@pytest.mark.parametrize(("tilt", "status"), [("2e-7", "passed"), ("1e-2", "incorrect")])
def test_a_gradient_may_take_the_other_side_of_a_step_only_within_rounding(on_stand_in, tilt, status):
    inputs = "torch.cat([torch.ones(1, 64), torch.rand(39, 64) + 1.01]), torch.randn(64, 64)"
    task = task_of("(x[:, :1] > 1) * (x @ w)", inputs, "x, w").model_copy(update={"domains": {"x": "as_given"}})
    task = task.model_copy(update={"source": task.source.replace("1.01])", "1.01]).requires_grad_()")})
    edge = "x[:, :1] > 1 - TILT" if status == "passed" else "x[:, :1] > 1 + 20 * TILT"
    method = f"""
    def backward(self, dy, x, w):
        kernels.launch("idle", grid=1, block=1)
        return (({edge.replace("TILT", tilt)}) * dy) @ w.T
    """
    own = stand_in_kernel("return (x[:, :1] > 1) * (x @ w)", arguments="x, w", members=method)
    verdict = judge(on_stand_in, own, task.with_backward())
    assert verdict.status == status, verdict.reason
