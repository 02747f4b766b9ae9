"""What a run would ask first, and about what it would cost. No model is called, and no run is written."""

from collections.abc import Iterator

from kernelkiln.errors import InputError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.pipeline.budget import ASSUMED_REPLY_TOKENS, BudgetTracker
from kernelkiln.pipeline.run_config import RunConfig
from kernelkiln.pipeline.search.policies import Move
from kernelkiln.pipeline.search.prompt_builder import Drafter
from kernelkiln.pipeline.search.similar import SimilarKernels
from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.prompts.render import count_tokens, prompt_tokens
from kernelkiln.records import RECORDED_MODEL, Prompt
from kernelkiln.runs.run import TaskRun
from kernelkiln.runs.spending import amount
from kernelkiln.runs.storage.store import Store


def preview(request: RunConfig) -> str:
    if request.settings.model == RECORDED_MODEL:
        raise InputError("The recorded replies come with their prompts and cost nothing. Name a model.")
    unusable = dict(request.unreadable)
    name, prompt = _first_prompt(request, unusable)
    return "\n".join(
        [
            f"==== the first prompt for {name}\n{prompt.system}\n\n{prompt.user}\n\n==== estimate",
            *(f"{name} cannot be used: {why}" for name, why in unusable.items()),
            *_estimate(
                request, prompt, prompt_tokens(prompt) - count_tokens(request.tasks[name].source), set(unusable)
            ),
            "With a GPU the prompt also has the baselines' times, and the seeds' unless the run is cold.",
            "Nothing was sent or written.",
        ]
    )


def _first_prompt(request: RunConfig, unusable: dict[str, str]) -> tuple[str, Prompt]:
    settings = request.settings
    with Evaluator(request.target, own_tasks=not request.earlier) as evaluator, Store.in_memory() as store:
        for name, task in request.tasks.items():
            try:
                task = evaluator.scale(task)
                facts = evaluator.inspect(task, with_neighbours=False)
            except Fault as fault:
                unusable[name] = fault.reason
                continue
            tree = Tree(store, TaskRun(task=task, facts=facts, error=None, baselines=None, attempts=()), settings)
            shelf = None if settings.cold else SimilarKernels({}, request.examples, request.target.name)
            if not (
                written := Drafter(settings, request.target, shelf).write(tree, Move("propose"), settings.roster[0])
            ):
                raise InputError(f"No prompt for {name} fits in {settings.roster[0].context_tokens} tokens of context.")
            return name, written
    raise InputError("\n".join(f"{name}: {why}" for name, why in unusable.items()))


def _shortfall(request: RunConfig, first: Prompt) -> str | None:
    purse = BudgetTracker(request.settings)
    for attempt in request.earlier.attempts if request.earlier else ():
        purse.count_earlier(attempt)
    return purse.shortfall(purse.expected(first, request.settings.roster[0]))


def _estimate(request: RunConfig, first: Prompt, common_tokens: int, unusable: set[str]) -> Iterator[str]:
    settings, roster, earlier = request.settings, request.settings.roster, request.earlier
    had = earlier.spending if earlier else None
    counted = had.replies - had.without_counts if had else 0
    usual = (had.completion_tokens or 0) // counted if had and counted else ASSUMED_REPLY_TOKENS
    shares = [model.share / sum(other.share for other in roster) for model in roster]
    replies = [min(usual, model.max_tokens or usual) for model in roster]
    requests = sent = 0
    tasks = [task for name, task in request.tasks.items() if name not in unusable]
    for task in tasks:
        done = (
            sum(bool(a.reply) for a in earlier.tasks[task.name].attempts)
            if earlier and task.name in earlier.tasks
            else 0
        )
        requests += (left := max(0, settings.attempts - done))
        # Each request but the first shows a kernel, or two.
        with_code = 0 if settings.policy == "best_of_n" else max(0, left - (not done))
        sent += left * (common_tokens + count_tokens(task.source)) + with_code * ASSUMED_REPLY_TOKENS
    came = round(requests * sum(share * reply for share, reply in zip(shares, replies, strict=True)))
    basis = "this run's mean so far" if counted else "assumed, and a reasoning model takes several times that"
    yield f"{len(tasks)} {'task' if len(tasks) == 1 else 'tasks'}, and up to {requests:,} requests."
    yield f"About {sent:,} tokens in and {came:,} out, with replies of {usual:,} tokens ({basis})."
    money = None
    if all(model.prices for model in roster):
        priced = ((model.prices, share, reply) for model, share, reply in zip(roster, shares, replies, strict=True))
        money = sum(share * prices.of(sent, requests * reply) for prices, share, reply in priced if prices)
        yield f"Cost: about {amount(money)}, with nothing cached."
    else:
        yield f"Cost: unknown, with no prices for {', '.join(m.name or 'the model' for m in roster if not m.prices)}."
    if requests and (shortfall := _shortfall(request, first)):
        yield f"No request would go out: {shortfall}."
        return
    needs = {
        "attempts": (requests, had.replies if had else 0),
        "tokens": (sent + came, (had.prompt_tokens or 0) + (had.completion_tokens or 0) if had else 0),
        "money": (money or 0, (had.money or 0) if had else 0),
    }
    for kind, (needed, spent) in needs.items():
        if (limit := getattr(settings.budget, kind)) is not None and needed and needed + spent > limit:
            affordable = int(requests * max(0, limit - spent) / needed)
            yield f"The budget of {kind} would end it after about {affordable:,} requests."
