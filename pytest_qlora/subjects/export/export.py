"""Export the candidate as a GGUF file, judge it through a server, and optionally install it in Ollama."""

import json
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest, write_atomically
from pytest_qlora.core.frozen import plain
from pytest_qlora.core.integrity import changed_meanwhile, current_digest
from pytest_qlora.core.recipe.sources import Connection
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import excerpt
from pytest_qlora.core.verdict import Verdict
from pytest_qlora.data.model_folder import is_stored_quantized
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.export import servers
from pytest_qlora.subjects.export.evidence import ChatForm, ChatFormJob
from pytest_qlora.subjects.export.judging import judge_export, template_violations
from pytest_qlora.subjects.export.modelfile import go_template, modelfile
from pytest_qlora.subjects.export.programs import (
    CONVERTER,
    WRITTEN_BY_THE_CONVERTER,
    check_can_make,
    find_programs,
    gguf_file,
)
from pytest_qlora.subjects.merge.folder import merged_folder
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.measure.server import ServedModel

MODELFILE, RECORD = "Modelfile", "export.json"
_SAMPLED_PROMPTS = 8
"""How many prompts of each cohort are compared with the server's rendering of them."""
_OLLAMA_NAME = re.compile(r"(\w[\w.:-]*/)?(\w[\w-]{0,79}/)?\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)


@dataclass(frozen=True)
class ExportOptions:
    """The options of `qlora export`. `kind` is the GGUF type, such as Q4_K_M."""

    kind: str
    ollama_name: str | None
    llama_cpp: Path | None
    template: Path | None
    scores_within: float
    habit_limits: Mapping[str, float]

    def programs(self) -> dict[str, Path]:
        """Find the programs that this export needs. Raise BadInput if one is missing or cannot do what is asked."""
        if self.ollama_name is not None and not _OLLAMA_NAME.fullmatch(self.ollama_name):
            raise BadInput(f'--ollama: {excerpt(self.ollama_name)} is not a model name like "router:v3"')
        quantizer = ["llama-quantize"] * (self.kind not in WRITTEN_BY_THE_CONVERTER)
        found = find_programs([CONVERTER, *quantizer, "ollama" if self.ollama_name else "llama-server"], self.llama_cpp)
        check_can_make(self.kind, found)
        return found


def export(lab: Lab, options: ExportOptions, programs: dict[str, Path]) -> tuple[Verdict, Path]:
    """Return the verdict and the GGUF file. The Modelfile and export.json are written next to that file."""
    task, adapter = _task_of(lab), candidate(lab)
    tables = {name: table for name, table in lab.recipe.row_cohorts.items() if table.scorer not in BY_LOGITS}
    rows, sampled = list[Row](), dict[str, range]()
    for cohort, table in tables.items():
        start = len(rows)
        rows += lab.rows(table.data, table)
        sampled[cohort] = range(start, len(rows), math.ceil((len(rows) - start) / _SAMPLED_PROMPTS))
    task_rows = lab.rows(tables[task].data, tables[task])
    mode, system = lab.in_mode(task_rows[0]).chat_template_kwargs, _shared_system_prompt(task_rows)
    job = ChatFormJob(
        label="reading the chat template",
        model=lab.model,
        adapter=adapter.pinned,
        mode=mode,
        rows=lab.pin(rows),
        sampled=[at for places in sampled.values() for at in places],
    )
    form = lab.workers.measure(job)
    needed = form.longest_prompt_tokens + max(table.ceiling for table in tables.values())
    context = min(1024 * math.ceil(max(4096, needed) / 1024), form.positions or needed)
    own = limits.read_text(options.template) if options.template else None
    template = (
        own if options.ollama_name and own else _template_for_ollama(form, rows, required=bool(options.ollama_name))
    )
    name = f"model-{options.kind}.gguf"
    text = template and modelfile(name, template, system, form.stop_texts, context)

    merged = merged_folder(lab, adapter, planted=False)
    if is_stored_quantized(merged.path):
        raise BadInput(f"{CONVERTER} needs unquantized weights, and the merged model is quantized; see [merge] into")
    gguf = gguf_file(lab, merged, options.kind, programs)
    (gguf.parent / RECORD).unlink(missing_ok=True)
    if text:
        write_atomically(gguf.parent / MODELFILE, text)
    files = _digests(gguf)

    lab.workers.progress.show("starting the server")
    with (
        servers.ollama(programs["ollama"], gguf.parent / MODELFILE)
        if options.ollama_name
        else servers.llama_server(programs["llama-server"], gguf, context, options.template)
    ) as server:
        served = ServedModel(
            lab,
            server.url,
            server.model,
            Connection(concurrency=servers.SLOTS, timeout_seconds=1800),
            adapter,
            folder=lab.workers.cache / "served" / json_digest([files, own, server.version]),
            as_sent=(lambda row: _as_sent_to_ollama(system, row))
            if options.ollama_name and system
            else lambda row: row,
        )
        sent = {
            cohort: _rendered_prompts(server, served, {at: rows[at] for at in places if at in form.prompts})
            for cohort, places in sampled.items()
        }
        template_problems = template_violations(form, sent)
        verdict = judge_export(lab, task, served, template_problems, options.scores_within, options.habit_limits)
        if form.prompts and not any(sent.values()):
            verdict.unverified.append("the template: this server does not show the prompts that it renders")
        if changed := lab.changed_files() or [file for file, now in _digests(gguf).items() if files.get(file) != now]:
            raise changed_meanwhile(changed[0])
        if options.ollama_name and verdict:
            server.keep_as(options.ollama_name)
    lab.workers.progress.clear()

    verdict.summary = f"{options.kind} through {server.version}: {verdict.summary}"
    verdict.unverified += _unverified(options, form, written=bool(text))
    _write_record(lab, options, verdict, gguf.parent, {"server": server.version, "files": files})
    if verdict and not options.ollama_name:
        verdict.details.append(f"serve it with: {_llama_command(gguf, mode, options.template)}")
    return verdict, gguf


def _rendered_prompts(server: servers.RunningServer, served: ServedModel, rows: dict[int, Row]) -> dict[int, str]:
    """Return the server's rendering of each row's prompt, if the server shows it."""
    texts = {at: server.prompt_for(served.question(row, 1).body) for at, row in rows.items()}
    return {at: text for at, text in texts.items() if text is not None}


def _task_of(lab: Lab) -> str:
    name = lab.recipe.task
    table = lab.recipe.row_cohorts.get(name or "")
    if name is None or table is None or table.scorer in BY_LOGITS:
        raise BadInput("an export is judged on its answers, so it needs [cohorts.task] with a scorer that reads text")
    return name


def _system_prompt(row: Row) -> str | None:
    return row.messages[0]["content"] if row.messages[0]["role"] == "system" else None


def _shared_system_prompt(rows: list[Row]) -> str | None:
    return prompts.pop() if len(prompts := set(map(_system_prompt, rows))) == 1 else None


def _as_sent_to_ollama(system: str, row: Row) -> Row:
    """Return the row as a client of Ollama would send it, given the Modelfile's `system` prompt.

    A row with that system prompt omits it. A row with no system prompt gets an empty one, which switches it off.
    """
    if _system_prompt(row) == system:
        return row.model_copy(update={"messages": row.messages[1:]})
    none = [{"role": "system", "content": ""}] * (_system_prompt(row) is None and not row.is_text)
    return row.model_copy(update={"messages": [*none, *row.messages]})


def _template_for_ollama(form: ChatForm, rows: list[Row], *, required: bool) -> str | None:
    tools = any(row.tools or any(turn.get("tool_calls") for turn in row.context) for row in rows)
    if (template := None if tools else go_template(form)) is None and required:
        why = "the rows have tools" if tools else "the chat template does not write the user's text unchanged"
        raise BadInput(
            f"{why}, so no Go template can be derived for Ollama; give one with --template, or leave out --ollama"
        )
    return template


def _digests(gguf: Path) -> dict[str, str | None]:
    return {file.name: current_digest(file) for file in (gguf, gguf.parent / MODELFILE) if file.exists()}


def _unverified(options: ExportOptions, form: ChatForm, *, written: bool) -> list[str]:
    found = ["the candidate's own quality: this only compares the export with it, so run the gate too"]
    if written and not options.ollama_name:
        found.append("the Modelfile: only --ollama judges it")
    if options.ollama_name and not options.template and form.turns and not form.turns.whole:
        found.append("longer conversations: the Modelfile's template renders them differently from the chat template")
    return found


def _write_record(lab: Lab, options: ExportOptions, verdict: Verdict, folder: Path, found: dict[str, Any]) -> None:
    """Write export.json. It leaves out the verdict's details, so that it quotes no row."""
    record = {
        part: getattr(verdict, part) for part in ("status", "summary", "violations", "doubt", "unverified", "figures")
    }
    record |= found | {"base": lab.base, "candidate": candidate(lab).files}
    record["limits"] = {"scores_within": options.scores_within, "habits": dict(options.habit_limits)}
    write_atomically(folder / RECORD, json.dumps(plain(record), indent=1) + "\n")


def _llama_command(gguf: Path, mode: dict[str, Any], template: Path | None) -> str:
    words = ["llama-server", "--jinja", "--temp", "0", "--model", gguf.name]
    words += ["--chat-template-kwargs", json.dumps(mode)] if mode else []
    return shlex.join([*words, *(["--chat-template-file", str(template)] if template else [])])
