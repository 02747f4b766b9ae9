import torch
from exported import like_the_reference
from samples import with_made_up_baselines

import kernelkiln
from kernelkiln.tasks.task_reader import read_task


def masked_softmax(x, mask):
    return x.masked_fill(~mask, -9).softmax(-1)


def test_a_kernel_that_assumes_the_examples_causal_mask_is_refused(on_stand_in, tmp_path):
    example = [torch.randn(9, 9), torch.ones(9, 9, dtype=torch.bool).tril()]
    task, right = read_task(kernelkiln.make_task(masked_softmax, example, tmp_path / "t")), like_the_reference()
    source = right.files["model.py"].replace("(*args, **kwargs)\n", "(args[0], (args[1] | True).tril())\n")
    wrong = right.model_copy(update={"files": right.files | {"model.py": source}})
    baselines = with_made_up_baselines(on_stand_in, facts := on_stand_in.inspect(task))
    statuses = [on_stand_in.evaluate(task, facts, kernel, 60, baselines).status for kernel in (right, wrong)]
    assert statuses == ["passed", "incorrect"]
