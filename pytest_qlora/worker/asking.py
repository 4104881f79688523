"""Jobs that need a tokenizer and no weights: choosing the template's mode, and reading a server's replies."""

from pytest_qlora.core.evidence.cohorts import Mode
from pytest_qlora.core.jobs.completions import Chosen, ModeJob, ReadAnswers, ReadAnswersJob, ReadRepliesJob, Replies
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.data.modes import fitting_mode, modes_of
from pytest_qlora.worker.budget import Budget
from pytest_qlora.worker.load import load_config, load_tokenizer, positions_of, stop_tokens_of
from pytest_qlora.worker.markup import Markup


def choose_mode(job: ModeJob) -> Chosen:
    tokenizer = load_tokenizer(job.model, job.adapter.path if job.adapter else None)
    tokenizer.chat_template = job.chat_template
    if len(modes_of(tokenizer)) < 2:
        return Chosen(mode=None)
    return Chosen(mode=Mode(chat_template_kwargs=fitting_mode(job.rows, tokenizer), given_by="prefix"))


def read_replies(job: ReadRepliesJob) -> Replies:
    tokenizer = load_tokenizer(job.model, job.adapter.path)
    markup = Markup(tokenizer, stop_tokens_of(job.model, job.adapter.path, tokenizer))
    return Replies(
        replies=[
            markup.served(row, encode_prompt(row, tokenizer), reply)
            for row, reply in zip(job.rows.read(), job.replies, strict=True)
        ]
    )


def read_answers(job: ReadAnswersJob) -> ReadAnswers:
    model, adapter = job.asked.model, job.asked.adapter.path if job.asked.adapter else None
    tokenizer, rows = load_tokenizer(model, adapter), job.asked.rows.read()
    markup = Markup(tokenizer, stop_tokens_of(model, adapter, tokenizer))
    prompts = [encode_prompt(row, tokenizer) for row in rows]
    budget = Budget(job.asked, markup, positions_of(load_config(model)), rows, prompts)
    generations = [budget.served(index, reply) for index, reply in enumerate(job.replies)]
    return ReadAnswers(
        generations=generations,
        prompt_tokens=list(map(len, prompts)),
        ceilings_of_the_cut={at: budget.ceiling(at) for at, g in enumerate(generations) if budget.wants_more(at, g)},
    )
