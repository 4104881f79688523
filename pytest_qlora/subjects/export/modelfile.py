"""Ollama's Modelfile. Ollama reads Go templates, so the judged Jinja one is written again from its fixed pieces."""

import json
import re

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.export.evidence import ChatForm

_GO_TEMPLATE = (
    '{{ $last := "" }}{{ range .Messages }}{{ if or .Content (ne .Role "system") }}'
    '{{ if and (eq $last "") (eq .Role "system") }}%(before_system)s'
    '{{ else if eq $last "" }}%(before_user)s'
    '{{ else if eq $last "system" }}%(system_to_user)s'
    '{{ else if eq .Role "assistant" }}%(user_to_assistant)s'
    '{{ else if eq $last "assistant" }}%(assistant_to_user)s'
    "{{ else }}\n\n{{ end }}"
    "{{ .Content }}{{ $last = .Role }}{{ end }}{{ end }}"
    '{{ if ne $last "assistant" }}%(before_answer)s{{ end }}'
)
"""An empty system turn is left out, which is how a request does without the Modelfile's SYSTEM."""


def go_template(form: ChatForm) -> str | None:
    if not form.templated:
        return "{{ .Prompt }}"
    if form.turns is None:
        return None
    return _GO_TEMPLATE % {name: _literal(text) for name, text in form.turns if isinstance(text, str)}


def _literal(text: str) -> str:
    """Text that Go or the Modelfile would read as markup is written as a Go string."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'\{\{|\{$|"""|\r', text) else text


def modelfile(gguf: str, template: str, system: str | None, stop_texts: list[str], context_tokens: int) -> str:
    lines = [f"FROM ./{gguf}", f"TEMPLATE {_quoted(template, 'the template')}"]
    if system:
        lines.append(f"SYSTEM {_quoted(system, 'the system prompt')}")
    lines += [f"PARAMETER stop {_quoted(text, 'a stop token')}" for text in stop_texts]
    # Ollama's own defaults sample, penalize repeats and cut long prompts, none of which was judged.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context_tokens}"]
    return "\n".join(lines) + "\n"


def _quoted(text: str, what: str) -> str:
    if '"""' in text:
        raise BadInput(f'{what} holds """, which a Modelfile has no way to write')
    return f'"""{text}"""' if re.search(r'["\s]', text) else f'"{text}"'
