"""Jobs that need a tokenizer and no weights: choosing the template's mode, and reading a server's replies."""

from pytest_qlora.core.evidence.cohorts import Mode
from pytest_qlora.core.jobs.completions import Chosen, ModeJob, ReadRepliesJob, Replies
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.data.modes import fitting_mode, modes_of
from pytest_qlora.worker.load import load_tokenizer, stop_tokens_of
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
