"""The model-written kernels of runs/stateful, on a GPU: their exports, and a fault planted in each."""

from pathlib import Path

import pytest
from exported import run_without_kernelkiln
from samples import CHECKOUT, with_made_up_baselines

import kernelkiln

pytestmark = pytest.mark.gpu
RUN = CHECKOUT / "runs/stateful"


@pytest.mark.essential
@pytest.mark.parametrize("name", ["kv_append", "adamw_step", "dropout_add_layernorm"])
def test_an_export_passes_opcheck_fullgraph_compilation_and_graph_replay(tmp_path, name):
    written = kernelkiln.export(RUN, tmp_path / "winners", [name], allow_slower=True)
    assert written.self_test == "passed", written.notes
    script = f"import stateful_checks, winners\nstateful_checks.{name}(winners)\nprint('ok')"
    print(output := run_without_kernelkiln(script, written.folder, Path(__file__).parent, cwd=written.folder))
    assert output.endswith("ok\n")


# An attempt, a part of its code, what replaces that, and a phrase of the refusal.
PLANTED = {
    "stride of the values ignored": (1, "v.stride(0) // unit, total", "row, total", "cache.values"),
    "no weight decay": (3, "1.0f - rate * weight_decay", "1.0f", "The updated params["),
    "step not stored": (3, "*step = t;", "", "The updated step"),
    "one mask for every row": (5, "keep8(int64_t(row) * G + k", "keep8(k", "Dropout must drop exactly"),
    "another row's mask in backward": (5, "__ldg(mask + size_t(row) * 32", "__ldg(mask + 0", "The gradient of x"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_refused(on_gpu, fault):
    number, old, new, phrase = PLANTED[fault]
    run = kernelkiln.open_run(RUN)
    kernel, task = run.attempt(number).kernel, run.tasks[run.attempt(number).task].task
    task = task.model_copy(
        update={"shapes": tuple(s.model_copy(update={"weight": 1}) for s in task.shapes if not s.weight)}
    )
    faulty = kernel.model_copy(update={"files": {name: text.replace(old, new) for name, text in kernel.files.items()}})
    facts = on_gpu.inspect(task, with_neighbours=False)
    right, wrong = (
        on_gpu.evaluate(task, facts, k, 60, with_made_up_baselines(on_gpu, facts)) for k in (kernel, faulty)
    )
    assert (right.status, wrong.status) == ("passed", "incorrect"), right.reason
    assert phrase in wrong.reason
