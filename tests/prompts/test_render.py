import pytest
from samples import CHECKOUT, ENVIRONMENT, LEAKY, kernel, passed, task_of

from kernelkiln import InputError
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.prompts.feedback import ledger_line
from kernelkiln.prompts.render import PromptContext, PromptRenderer, read_templates
from kernelkiln.records import Attempt, Baselines, ShapeBaselines, Timing, Verdict
from kernelkiln.tasks.task_reader import read_task

BASELINES = Baselines(
    environment=ENVIRONMENT,
    copy_gb_per_s=3000,
    shapes={"main": ShapeBaselines(timings={"eager": Timing(samples_us=(10, 10), wall_us=20)}, floor_us=1)},
)


def prompt(evaluator, intent, verdict=None, prompter=None, **options):
    history = [Attempt(id=7, task="leaky", origin="model", idea="Use warps.", kernel=kernel(), verdict=verdict)]
    facts = evaluator.inspect(LEAKY)
    ledger = [ledger_line(attempt) for attempt in history]
    brief = PromptContext(intent, LEAKY, facts, ENVIRONMENT.gpu, BASELINES, ledger, parent=history[0], **options)
    return (prompter or PromptRenderer()).render(brief)


def test_a_proposal_has_the_task_its_shapes_the_gpu_and_the_baselines(without_gpu):
    found = prompt(without_gpu, "propose")
    for phrase in (LEAKY.source, "x: float32[64, 129] -> float32[64, 129]", "checked, not timed", "132 SMs"):
        assert phrase in found.user
    assert "| main | eager 10.00 | 1.00 |" in found.user
    assert "kernels.launch" in found.system and "kernels.launch" not in found.user


def test_a_repair_has_the_code_and_the_exact_fault(without_gpu):
    found = prompt(without_gpu, "repair", Verdict(status="compile_error", reason="kernel.cu(3): {{ oops }} ```"))
    assert all(text in found.user for text in kernel().files.values())
    assert "It does not compile:\n\n````\nkernel.cu(3): {{ oops }} ```\n````" in found.user


def test_a_speed_up_sets_the_time_against_baseline_and_floor(without_gpu):
    found = prompt(without_gpu, "speed_up", passed(4))
    assert "| main | 1 | 4.00 | 10.00 | 2.50x | 1.00 | 25% |" in found.user
    assert "Attempt 7: Use warps. => scores 2.500x" in found.user


@pytest.mark.parametrize(
    ("name", "gpu", "present"),
    [
        ("softmax", "H100", {"cluster"}),
        ("softmax", "A100", set()),
        ("linear_gelu", "H200", {"cluster", "Bound by products", "wgmma"}),
        ("linear_gelu", "B200", {"cluster", "Bound by products"}),
        ("linear_gelu", "L40S", {"Bound by products"}),
    ],
)
def test_the_guide_names_only_what_the_task_needs_and_the_gpu_has(without_gpu, name, gpu, present):
    task = read_task(name)
    brief = PromptContext("propose", task, without_gpu.inspect(task, with_neighbours=False), known_gpu(gpu))
    found = PromptRenderer().render(brief).user
    assert "Bound by memory" in found
    assert {phrase for phrase in ("cluster", "Bound by products", "wgmma") if phrase in found} == present


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_guide_to_split_matmuls_is_for_float32_alone(without_gpu, dtype):
    task = read_task("linear_gelu").as_set({"dtype": dtype})
    brief = PromptContext("propose", task, without_gpu.inspect(task, with_neighbours=False), known_gpu("H200"))
    assert ("high and low 16-bit parts" in PromptRenderer().render(brief).user) == (dtype == "float32")


@pytest.mark.parametrize("call", ["parse_file({path!r})", "parse_raw('N.', allow_pickle=True)", "__class__.__mro__"])
def test_a_template_from_a_run_file_reaches_no_file_and_no_code(without_gpu, tmp_path, call):
    (dummy := tmp_path / "dummy.json").write_text('{"name": "DUMMY", "source": ""}')
    prompter = PromptRenderer({"guide.md.j2": "{{ task." + call.format(path=str(dummy)) + " }}"})
    with pytest.raises(InputError, match="unsafe"):
        prompt(without_gpu, "propose", prompter=prompter)


def test_the_guide_is_left_out_for_room_or_at_the_users_wish(without_gpu):
    assert "# Techniques" in prompt(without_gpu, "propose").user
    assert "# Techniques" not in prompt(without_gpu, "propose", guided=False).user
    assert (
        "# Techniques"
        not in prompt(without_gpu, "propose", prompter=PromptRenderer({"guide.md.j2": "{# nothing #}"})).user
    )


def test_the_prompt_says_what_must_be_written_and_what_may_be_assumed(without_gpu):
    task = task_of(
        "self.total.add_(x.mul_(2)) + y", "torch.rand(3), torch.rand(3)", "x, y", "self.total = torch.ones(3)"
    )
    task = task.model_copy(update={"domains": {"y": "finite"}})
    found = PromptRenderer().render(PromptContext("propose", task, without_gpu.inspect(task), ENVIRONMENT.gpu)).user
    assert "in place: `x`, `self.total`." in found and "`y` is never NaN or infinite." in found
    assert "The reference writes" not in prompt(without_gpu, "propose").user


def test_otherwise_identical_prompts_differ_only_at_the_end(without_gpu):
    first, second = (prompt(without_gpu, "propose", twin=twin) for twin in (0, 1))
    assert second.system == first.system
    assert second.user.startswith(first.user) and second.user != first.user


def test_hints_go_by_the_tasks_name_and_stay_text(without_gpu):
    prompter = PromptRenderer(hints={"*": "Use {{ warps }}.", "lea*": "Be brief.", "conv*": "Use tensor cores."})
    found = prompt(without_gpu, "propose", prompter=prompter).user
    assert "Use {{ warps }}.\n\nBe brief." in found and "tensor cores" not in found
    assert found.index("Be brief.") < found.index("Tried so far")


def test_a_users_template_replaces_only_the_built_in_of_its_name(without_gpu, tmp_path):
    (tmp_path / "propose.md.j2").write_bytes("Mine, for {{ task.name }}.\r\n".encode("utf-8-sig"))
    found = prompt(without_gpu, "propose", prompter=PromptRenderer(read_templates(tmp_path)))
    assert found.user.endswith("\nMine, for leaky.") and found.system == prompt(without_gpu, "propose").system


@pytest.mark.parametrize(
    ("name", "text", "phrase"),
    [
        ("propos.md.j2", "", "Did you mean propose.md.j2"),
        ("notes.txt", "", "holds no template"),
        ("repair.md.j2", "\n{% if %}", "repair.md.j2, line 2"),
        ("repair.md.j2", "{{ parnet.id }}", "uses parnet.*Did you mean parent"),
        ("propose.md.j2", "{{ task.nam }}", "cannot give a propose prompt for leaky"),
        ("propose.md.j2", "{{ files.__globals__.re }}", "unsafe"),
    ],
)
def test_a_bad_template_is_named(without_gpu, tmp_path, name, text, phrase):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=phrase):
        prompt(without_gpu, "propose", prompter=PromptRenderer(read_templates(tmp_path)))


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("kv_append", ["with strides (6144, 128, 1)", "-> nothing", "PagedCache(keys=Tensor, values=Tensor)"]),
        ("adamw_step", ["params: 148 tensors (1 of", "in place: `params`, `exp_avgs`, `exp_avg_sqs`, `step`."]),
        ("dropout_add_layernorm", ["p = 0.1 over [32, 1024, 1024]", "torch.bfloat16)`", "save_for_backward("]),
    ],
)
def test_a_prompt_says_all_that_the_call_does(without_gpu, name, phrases):
    task = read_task(CHECKOUT / "examples" / name if name == "kv_append" else name)
    context = PromptContext("propose", task, without_gpu.inspect(task, False), ENVIRONMENT.gpu, prefers_memory=True)
    text = PromptRenderer().render(context).user
    assert [phrase for phrase in (*phrases, "Memory comes first") if phrase not in text] == []
    assert len(text) < 14_000


def test_a_prompt_says_how_a_launcher_reaches_a_data_file(without_gpu, tmp_path):
    (tmp_path / "slope.txt").write_text("0.1")
    slope = "float(__import__('pathlib').Path(__file__).with_name('slope.txt').read_text())"
    (tmp_path / "task.py").write_text(f"SLOPE = {slope}\n{LEAKY.source}")
    task = read_task(tmp_path)
    text = (
        PromptRenderer().render(PromptContext("propose", task, without_gpu.inspect(task, False), ENVIRONMENT.gpu)).user
    )
    assert "`slope.txt`" in text and "from kernelkiln_task import" in text
