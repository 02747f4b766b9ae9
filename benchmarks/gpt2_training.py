"""Trains GPT-2 small with a run's exported AdamW and dropout kernels, beside PyTorch: gpt2_training.py RUN

RUN is runs/stateful, whose norm is of GPT-2's width. The text is the bytes of Python's standard library. Strict
mode is on, so no call falls back to PyTorch. It ends with status 1 if the loss is further from PyTorch's than another
seed's is.
"""

import importlib
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import kernelkiln
from kernelkiln.runs.views.terminal import table

STEPS, WARM_UP_STEPS, LAST_STEPS, BATCH, TOKENS = 200, 40, 20, 8, 1024
RATE, BETAS, EPS, WEIGHT_DECAY = 3e-4, (0.9, 0.95), 1e-8, 0.1
CONFIG, GPU = GPT2Config(use_cache=False), torch.device("cuda")

Forward = Callable[[torch.Tensor], torch.Tensor]
Update = Callable[[float], None]


class Curve(NamedTuple):
    losses: list[float]
    step_ms: float
    peak_bytes: int


def with_pytorch(model: Any) -> tuple[Forward, Update]:
    optimiser = torch.optim.AdamW(model.parameters(), RATE, BETAS, EPS, WEIGHT_DECAY, fused=True)

    def update(rate: float) -> None:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()

    return lambda ids: model(ids).logits, update


def with_kernels(model: Any, package: ModuleType) -> tuple[Forward, Update]:
    """Fuses each sublayer's dropout and residual sum with the next norm, but for the last, whose sum is not used."""
    body, params = model.transformer, list(model.parameters())
    norms = [norm for block in body.h for norm in (block.ln_1, block.ln_2)]
    fused_class = importlib.import_module(f"{package.__name__}.dropout_add_layernorm").Model
    joints = [fused_class(CONFIG.n_embd, CONFIG.resid_pdrop).to(GPU) for _ in norms[1:]]
    for joint, norm in zip(joints, norms[1:], strict=True):
        joint.norm.weight, joint.norm.bias = norm.weight, norm.bias
    for block in body.h:
        block.attn.resid_dropout = torch.nn.Identity()
    for block in body.h[:-1]:
        block.mlp.dropout = torch.nn.Identity()

    def forward(ids: torch.Tensor) -> torch.Tensor:
        residual = body.drop(body.wte(ids) + body.wpe.weight[: ids.shape[1]])
        normed, waiting = norms[0](residual), iter(joints)
        for block in body.h:
            normed, residual = next(waiting)(block.attn(normed)[0], residual)
            if block is not body.h[-1]:
                normed, residual = next(waiting)(block.mlp(normed), residual)
        return model.lm_head(body.ln_f(residual + body.h[-1].mlp(normed)))

    adamw = importlib.import_module(f"{package.__name__}.adamw_step").Model(BETAS, EPS, WEIGHT_DECAY)
    averages, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
    step, lr = torch.zeros((), device=GPU), torch.zeros((), device=GPU)

    @torch.no_grad()
    def update(rate: float) -> None:
        adamw(params, [param.grad for param in params], averages, squares, step, lr.fill_(rate))

    return forward, update


def train(text: torch.Tensor, seed: int, dropout_seed: int, setup: Callable[[Any], tuple[Forward, Update]]) -> Curve:
    """`seed` gives the initial weights and the batches."""
    torch.manual_seed(seed)
    with GPU:
        model = GPT2LMHeadModel(CONFIG).train()
        places = torch.randint(len(text) - TOKENS, (STEPS, BATCH, 1)) + torch.arange(TOKENS + 1)
    forward, update = setup(model)
    torch.manual_seed(dropout_seed)
    torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for step, batch in enumerate(text[places].long()):
        began = time.perf_counter()
        with torch.autocast(GPU.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(forward(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        update(RATE * min(1, (step + 1) / WARM_UP_STEPS))
        model.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return Curve(losses, 1e3 * statistics.median(seconds), torch.cuda.max_memory_allocated())


def main(run: str, scratch: Path) -> int:
    exported = kernelkiln.export(kernelkiln.open_run(run), scratch / "winners", test=False, allow_slower=True)
    sys.path.insert(0, str(exported.folder))
    (package := importlib.import_module("winners")).set_strict()
    content = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(GPU)
    kernels = train(text, 0, 0, lambda model: with_kernels(model, package))
    curves = {
        "PyTorch": train(text, 0, 0, with_pytorch),
        "the kernels": kernels,
        "PyTorch, other dropout masks": train(text, 0, 1, with_pytorch),
        "PyTorch, another seed": train(text, 1, 1, with_pytorch),
    }
    distances = {
        name: statistics.fmean(
            abs(own - theirs) for own, theirs in zip(curve.losses, curves["PyTorch"].losses, strict=True)
        )
        for name, curve in curves.items()
    }
    rows = [
        {
            "training": name,
            "first loss": f"{curve.losses[0]:.4f}",
            f"last {LAST_STEPS} losses": f"{statistics.fmean(curve.losses[-LAST_STEPS:]):.4f}",
            "mean distance": f"{distances[name]:.4f}",
            "ms a step": f"{curve.step_ms:.1f}",
            "peak GB": f"{curve.peak_bytes / 1e9:.2f}",
        }
        for name, curve in curves.items()
    ]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{table(rows)}")
    return int(not distances["the kernels"] <= distances["PyTorch, another seed"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], Path(folder)))
