"""Previews a run's first prompt and estimates its cost. No model is called, and no run is written."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.pipeline.budget import ASSUMED_REPLY_TOKENS, BudgetTracker
from kernelkiln.pipeline.run_config import RunConfig
from kernelkiln.pipeline.search.policies import Move
from kernelkiln.pipeline.search.prompt_builder import PromptBuilder
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree, attempts_of
from kernelkiln.prompts.render import count_tokens, prompt_tokens
from kernelkiln.records import RECORDED_MODEL, Prompt, Task, TaskFacts
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.spending import amount, total_spending
from kernelkiln.runs.storage.store import Store
from kernelkiln.tasks.exportability import export_warnings
from kernelkiln.tasks.neighbours import reference_files

MAX_THREADS = 8


def preview(config: RunConfig) -> str:
    if config.settings.model == RECORDED_MODEL:
        raise InputError("The recorded replies come with their prompts and cost nothing. Name a model.")
    unusable = dict(config.unreadable)
    inspected = _inspect(config, unusable)
    name, (task, facts) = next(iter(inspected.items()))
    prompt = _first_prompt(config, task, facts)
    return "\n".join(
        [
            f"==== the first prompt for {name}\n{prompt.system}\n\n{prompt.user}\n\n==== estimate",
            *(f"{name} cannot be used: {why}" for name, why in unusable.items()),
            *(f"{name}: {warning}" for name, found in inspected.items() for warning in export_warnings(*found)),
            *_estimate(config, prompt, prompt_tokens(prompt) - _source_tokens(task), set(unusable)),
            "With a GPU the prompt also has the baselines' times, and the seeds' unless the run is cold.",
            "Nothing was sent or written.",
        ]
    )


def _inspect(config: RunConfig, unusable: dict[str, str]) -> dict[str, tuple[Task, TaskFacts]]:
    """Inspects every task, and adds those that fail to `unusable`. Raises InputError if none is left."""
    inspected = {}
    with Evaluator(config.target, own_tasks=not config.earlier) as evaluator, contextlib.ExitStack() as stack:

        def inspect(task: Task) -> tuple[Task, TaskFacts]:
            stored = config.earlier.tasks.get(task.name) if config.earlier else None
            if stored and stored.facts and stored.task.as_requested == task:
                task = stored.task
            else:
                task = evaluator.scale(task)
                task = task if config.settings.protocol else evaluator.with_inferred_ranges(task)
            return task, evaluator.inspect(task, with_neighbours=False)

        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
        stack.callback(threads.shutdown, cancel_futures=True)
        for name, job in [(name, threads.submit(inspect, task)) for name, task in config.tasks.items()]:
            try:
                inspected[name] = job.result()
            except Fault as fault:
                unusable[name] = fault.reason
    if not inspected:
        raise InputError("\n".join(f"{name}: {why}" for name, why in unusable.items()))
    return inspected


def _first_prompt(config: RunConfig, task: Task, facts: TaskFacts) -> Prompt:
    settings, model = config.settings, config.settings.resolved_models[0]
    with Store(Path(":memory:"), writer=True) as store:
        tree = Tree(store, TaskRun(task=task, facts=facts, error=None, baselines=None, attempts=()), settings)
        similar = None if settings.cold else SimilarKernels({}, config.examples, config.target.name)
        if not (prompt := PromptBuilder(settings, config.target, similar).build(tree, Move("propose"), model)):
            raise InputError(f"No prompt for {task.name} fits in {model.context_tokens} tokens of context.")
    return prompt


def _source_tokens(task: Task) -> int:
    return sum(map(count_tokens, (task.source, *reference_files(task).values())))


def _estimate(config: RunConfig, first: Prompt, common_tokens: int, unusable: set[str]) -> Iterator[str]:
    settings, models, earlier = config.settings, config.settings.resolved_models, config.earlier
    spending = total_spending(earlier.attempts if earlier else ())
    counted = spending.replies - spending.without_counts
    reply_tokens = (spending.completion_tokens or 0) // counted if counted else ASSUMED_REPLY_TOKENS
    shares = [model.share / sum(other.share for other in models) for model in models]
    replies = [min(reply_tokens, model.max_tokens or reply_tokens) for model in models]
    requests = tokens_in = 0
    tasks = [task for name, task in config.tasks.items() if name not in unusable]
    for task in tasks:
        stored = earlier.tasks.get(task.name) if earlier else None
        done = sum(bool(attempt.reply) for attempt in stored.attempts) if stored else 0
        requests += (left := max(0, attempts_of(task.name, settings, earlier.workload if earlier else None) - done))
        # Each request but the first shows a kernel, or two.
        with_code = 0 if settings.policy == "best_of_n" else max(0, left if done else left - 1)
        tokens_in += left * (common_tokens + _source_tokens(task)) + with_code * ASSUMED_REPLY_TOKENS
    tokens_out = round(requests * sum(share * reply for share, reply in zip(shares, replies, strict=True)))
    basis = "this run's mean so far" if counted else "assumed, and a reasoning model takes several times that"
    yield f"{len(tasks)} {'task' if len(tasks) == 1 else 'tasks'}, and up to {requests:,} requests."
    yield f"About {tokens_in:,} tokens in and {tokens_out:,} out, with replies of {reply_tokens:,} tokens ({basis})."
    money = None
    if all(model.prices for model in models):
        priced = ((model.prices, share, reply) for model, share, reply in zip(models, shares, replies, strict=True))
        money = sum(share * prices.of(tokens_in, requests * reply) for prices, share, reply in priced if prices)
        yield f"Cost: about {amount(money)}, with nothing cached."
    else:
        yield f"Cost: unknown, with no prices for {', '.join(m.name or 'the model' for m in models if not m.prices)}."
    budget = BudgetTracker(settings)
    for attempt in earlier.attempts if earlier else ():
        budget.count_earlier(attempt)
    if requests and not budget.has_room(budget.expected(first, models[0])):
        yield f"No request would go out: {budget.shortfall}."
        return
    needs = {
        "attempts": (requests, spending.replies),
        "tokens": (tokens_in + tokens_out, (spending.prompt_tokens or 0) + (spending.completion_tokens or 0)),
        "money": (money or 0, spending.money or 0),
    }
    for kind, (needed, spent) in needs.items():
        if (limit := getattr(settings.budget, kind)) is not None and needed and needed + spent > limit:
            affordable = int(requests * max(0, limit - spent) / needed)
            yield f"The budget of {kind} would end it after about {affordable:,} requests."
