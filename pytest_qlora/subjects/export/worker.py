"""Find the fixed text that a chat template puts between turns, by rendering sample conversations."""

import math
import re
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.data.templating import reads_the_clock, render_prompt, template_source
from pytest_qlora.lab.worker.load import load_config, load_tokenizer, positions_of, stop_tokens_of
from pytest_qlora.subjects.export.evidence import ChatForm, ChatFormJob, Turns


def chat_form(job: ChatFormJob) -> ChatForm:
    tokenizer = load_tokenizer(job.model, job.adapter.path)
    stops = [token for token in stop_tokens_of(job.model, job.adapter.path, tokenizer) if token < len(tokenizer)]
    positions, rows = positions_of(load_config(job.model)), job.rows.read()
    chats = [at for at in job.sampled if tokenizer.chat_template and not rows[at].is_text]
    return ChatForm(
        turns=turns_of(tokenizer, job.mode) if tokenizer.chat_template else None,
        templated=bool(tokenizer.chat_template),
        stop_texts=[text for token in stops if (text := tokenizer.decode([token]))],
        longest_prompt_tokens=max(len(encode_prompt(row, tokenizer)) for row in rows),
        positions=int(positions) if math.isfinite(positions) else None,
        prompts={at: render_prompt(rows[at], tokenizer) for at in chats},
        bos_text=tokenizer.bos_token or "",
        reads_the_clock=reads_the_clock(template_source(tokenizer)),
    )


def turns_of(tokenizer: Any, mode: dict[str, Any]) -> Turns | None:
    """Return the template's text around each kind of turn, or None if it alters or repeats the user's text."""
    # If the tokenizer adds a BOS token, so does the server, so the text must not include it.
    added = tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""

    def between(*roles: str) -> list[str] | None:
        """Return the text before, between and after turns with these roles, or None if that cannot be told."""
        said = [f"Words{at}Here" for at in range(len(roles))]
        turns = [{"role": role, "content": words} for role, words in zip(roles, said, strict=True)]
        try:
            text = render_prompt(Row(messages=turns, chat_template_kwargs=mode), tokenizer).removeprefix(added)
        except BadInput:
            return None
        return re.split(r"Words\dHere", text) if re.findall(r"Words\dHere", text) == said else None

    if (alone := between("user")) is None:
        return None
    system = between("system", "user")
    before_system, system_to_user, _ = system or (alone[0], "\n\n", "")
    _, asked, answered, _ = between("user", "assistant", "user") or ("", alone[1], "\n", "")
    opening, roles = ([before_system, system_to_user], ["system"]) if system else ([alone[0]], [])
    longer = between(*roles, *["user", "assistant"] * 2, "user")
    return Turns(
        before_system=before_system,
        system_to_user=system_to_user,
        before_user=alone[0],
        user_to_assistant=asked,
        assistant_to_user=answered,
        before_answer=alone[1],
        whole=longer == [*opening, *[asked, answered] * 2, alone[1]],
    )
