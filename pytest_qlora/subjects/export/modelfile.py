"""Write Ollama's Modelfile. Ollama needs a Go template, which is built from the Jinja template's fixed text."""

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
"""The template skips an empty system turn. A request can send one to switch off the Modelfile's SYSTEM."""


def go_template(form: ChatForm) -> str | None:
    """Return the Go template that formats prompts as they were judged, or None if none can be derived."""
    if not form.templated:
        return "{{ .Prompt }}"
    if form.turns is None:
        return None
    return _GO_TEMPLATE % {name: _literal(text) for name, text in form.turns if isinstance(text, str)}


def modelfile(gguf: str, template: str, system: str | None, stop_texts: list[str], context_tokens: int) -> str:
    lines = [f"FROM ./{gguf}", f"TEMPLATE {_quoted(template, 'the template')}"]
    if system:
        lines.append(f"SYSTEM {_quoted(system, 'the system prompt')}")
    lines += [f"PARAMETER stop {_quoted(text, 'a stop token')}" for text in stop_texts]
    # By default Ollama samples, penalizes repeats and truncates long prompts. The candidate was judged without these.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context_tokens}"]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """Return the text for use in a Go template, as a Go string if Go or the Modelfile would read it as markup."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if re.search(r'\{\{|\{$|"""|\r', text) else text


def _quoted(text: str, what: str) -> str:
    if '"""' in text:
        raise BadInput(f'{what} holds """, which cannot be written in a Modelfile')
    return f'"""{text}"""' if re.search(r'["\s]', text) else f'"{text}"'
