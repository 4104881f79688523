"""Read the candidate as a server would, and send the cohorts' rows to a running server."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pytest_qlora.core.errors import BadInput, MeasurementFailed, NotApplicable
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.recipe.shipping import ServingTable
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row, evenly
from pytest_qlora.core.text import count
from pytest_qlora.data.adapter_files import WEIGHTS, lora_pairs
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import chat_template_of, multimodal_class, read_settings
from pytest_qlora.engine.client import Client, Question
from pytest_qlora.engine.evidence import Completions, Generation, ReadRepliesJob, ServedReply
from pytest_qlora.engine.requests import question_for
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.adapter_files.measure import candidate_files
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.evidence import Pair
from pytest_qlora.subjects.quality.measure.answers import base_completions, tuned_completions
from pytest_qlora.subjects.quality.measure.cohorts import applicable_samples, paired
from pytest_qlora.subjects.quality.measure.samples import Sample
from pytest_qlora.subjects.quality.scorers.scoring import score
from pytest_qlora.subjects.serving.evidence import Exchange, Servable, Served
from pytest_qlora.subjects.serving.faults import ServedBase

RULES_TAKEN_FROM = {"vllm": "0.36.0", "llama.cpp": "f5e6915", "transformers": "5.27.1", "peft": "0.22.0"}
_GIVE_UP_AFTER = 8
"""After this many rows without an answer, the remaining rows are not sent."""
_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings")


@dataclass(frozen=True)
class _Request:
    """One request for the server, with its row and what the base and the candidate answered locally."""

    sample: Sample
    row: Row
    pair: Pair
    base: Generation
    judged: Generation
    question: Question


def servable(lab: Lab, fault: Fault | None = None) -> Servable:
    """Collect what the server's rules need from the candidate's config, its tensor shapes and the base's config."""
    table = lab.recipe.serving
    if table.merged:
        raise NotApplicable("the server gets a merged model, so its rules for adapters do not apply")
    adapter = candidate_files(lab, fault)
    shapes = {tensor.name: tensor.shape for tensor in stored_tensors(adapter.path / WEIGHTS)}
    pairs = list(lora_pairs(shapes))
    others = sorted(shapes.keys() - {key for _, a, b in pairs for key in (a, b)})
    base = read_settings(lab.base_folder / "config.json")
    architecture = next(iter(base.get("architectures") or ()), None)
    base |= base.get("text_config") or {}
    rows = {shapes[key][0] for key in others if key.endswith(".weight") and set(key.split(".")) & set(_EMBEDDINGS)}
    return Servable(
        server=table.server,
        version=RULES_TAKEN_FROM[table.server],
        max_lora_rank=table.max_lora_rank,
        enable_embedding_modules=table.enable_embedding_modules,
        config={key: value for key, value in adapter.config.items() if key != "base_model_name_or_path"},
        ranks={module.removeprefix("base_model.model."): shapes[a][0] for module, a, _ in pairs if shapes[a]},
        other_tensors=[key.removeprefix("base_model.model.") for key in others],
        resized_vocabulary="vocab_size" in base and bool(rows - {base["vocab_size"]}),
        tied_embeddings=bool(base.get("tie_word_embeddings", True)),
        classes=_mismatched_classes(lab),
        architecture=architecture,
        rules=2,
    )


def served(lab: Lab, fault: Fault | None = None) -> Served:
    """Ask the recipe's server and score its replies.

    This is never cached, because the server can change at any time.
    """
    table = lab.recipe.serving
    if table.url is None or table.model is None:
        raise lab.nothing_to_judge("a server's answers", "the recipe names no serving.url")
    asked = _requests(lab, fault)
    questions = [item.question for item in asked]
    if isinstance(fault, ServedBase):
        bases = {json_digest(item.question.body): item.base for item in asked}
        with listening(replaying(lambda body: bases[json_digest(body)])) as url:
            replies, seconds = ask_timed(url, table.model_copy(update={"api_key_env": None}), questions)
    else:
        replies, seconds = ask_timed(url := table.url, table, questions)
    replies = _parse_replies(lab, fault, asked, replies)
    scored = {item.sample.name: item.sample.table for item in asked if item.sample.table.scorer not in BY_LOGITS}
    return Served(
        url=url,
        model=table.model,
        concurrency=table.concurrency,
        seconds=seconds,
        exchanges=[_exchange(lab, item, reply) for item, reply in zip(asked, replies, strict=True)],
        score_ranges={name: (cohort.score_range[0], cohort.score_range[1]) for name, cohort in scored.items()},
    )


def ask_timed(url: str, table: ServingTable, questions: Sequence[Question]) -> tuple[list[ServedReply], float]:
    """Return the replies, and the seconds that they took in total at the table's concurrency."""
    with Client(url, table, "serving") as client:
        # This request is not timed, because some servers load the model on first use.
        (first,) = client.ask_all(questions[:1], give_up_after=1)
        if not first.answered:
            attempts = count(len(first.retried), "attempt")
            raise MeasurementFailed(f"{url} gave no answer in {attempts}: {first.retried[-1]}")
        started = time.perf_counter()
        return client.ask_all(questions, give_up_after=_GIVE_UP_AFTER), time.perf_counter() - started


def _mismatched_classes(lab: Lab) -> tuple[str, str] | None:
    own = multimodal_class(lab.base_folder)
    return (lab.model.model_class, own) if own and lab.model.model_class else None


def _parse_replies(
    lab: Lab, fault: Fault | None, asked: list[_Request], replies: list[ServedReply]
) -> list[ServedReply]:
    """Parse the replies as local ones are. A server without parsers leaves reasoning and tool calls in the text."""
    job = ReadRepliesJob(
        label="reading the server's replies",
        model=lab.model,
        adapter=candidate(lab, fault).pinned,
        rows=lab.pin([item.row for item in asked]),
        replies=[Reply(**reply.parts()) for reply in replies],
    )
    return [
        sent.model_copy(update=read.parts() | {"unparsed": _left_unparsed(read, sent)})
        for sent, read in zip(replies, lab.workers.measure(job).replies, strict=True)
    ]


def _left_unparsed(read: Reply, sent: Reply) -> bool:
    """Return whether our parser found reasoning or tool calls that the server left in the text."""
    return bool((read.reasoning and not sent.reasoning) or (read.tool_calls and not sent.tool_calls))


def _requests(lab: Lab, fault: Fault | None) -> list[_Request]:
    """Build requests for held-out rows that the candidate answered. A likelihood cohort has only a few such rows."""
    adapter, table = candidate(lab, fault), lab.recipe.serving
    samples = applicable_samples(lab)
    bases, tuned = base_completions(lab, samples), tuned_completions(lab, samples, adapter, "the candidate")
    tokenizer = adapter.path if has_tokenizer(adapter.path) else lab.base_folder
    templated, asked = bool(chat_template_of(tokenizer)), []
    for sample, before, after in zip(samples, bases, tuned, strict=True):
        pairs = paired(lab, sample, before, after).pairs
        usable = [index for index in sorted(after.generations) if not pairs[index].seen_in_training]
        thinking = max((reply.reasoning_tokens for reply in after.generations.values()), default=0)
        for index in evenly(usable, table.rows):
            row, judged = lab.in_mode(sample.rows[index]), after.generations[index]
            question = _question(table, row, _max_tokens(sample.table, judged, thinking), templated)
            asked.append(_Request(sample, row, pairs[index], before.generations[index], judged, question))
    if not asked:
        raise BadInput("no cohort has a held-out row to send to the server")
    return asked


def _max_tokens(cohort: CohortTable, judged: Generation, longest_thought: int) -> int:
    """Return a request's token limit. It covers both reasoning and answer, and a server may reason for longer."""
    needed = len(judged.tokens) + (not judged.truncated)
    return min(cohort.ceiling, max(needed, cohort.answer_room + 2 * longest_thought))


def _question(table: ServingTable, row: Row, max_tokens: int, templated: bool) -> Question:
    more: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    if table.server == "vllm":
        more["repetition_penalty"] = 1.0  # Otherwise vLLM uses the penalty in the model's generation config.
    return question_for(row, table.model or "", max_tokens, templated=templated, more=more | table.request)


def _exchange(lab: Lab, item: _Request, reply: ServedReply) -> Exchange:
    cohort, value = item.sample.table, None
    if reply.answered and cohort.scorer not in BY_LOGITS:
        generation = Generation(**reply.parts(), tokens=[])
        completions = Completions(generations={0: generation}, batches=[], stop_tokens=[])
        value = score(lab, cohort, [item.row], completions)[0].score
    return Exchange(
        cohort=item.sample.name,
        line=item.row.line,
        base=item.pair.base,
        judged=item.pair.adapter,
        had_room=not item.judged.truncated and len(item.judged.tokens) < item.question.body["max_tokens"],
        reply=reply,
        score=value,
        group=item.pair.group,
    )


class StreamHandler(BaseHTTPRequestHandler):
    """A request handler that streams replies in the format of OpenAI's API."""

    def body(self) -> dict[str, Any]:
        return dict(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def start_stream(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def send_piece(self, text: str, finish_reason: str | None = None, **more: Any) -> None:
        """Send one chunk of the reply. `more` adds fields to a chat chunk's delta."""
        piece = {"delta": {"content": text, **more}} if "/chat/" in self.path else {"text": text}
        self.wfile.write(f"data: {json.dumps({'choices': [piece | {'finish_reason': finish_reason}]})}\n\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def listening(handler: type[StreamHandler]) -> Iterator[str]:
    """Run a server on loopback while the block runs, and yield its URL."""
    with _Server(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()


def replaying(answer: Callable[[dict[str, Any]], Reply]) -> type[StreamHandler]:
    """Return a handler that streams the reply that `answer` gives for each request's body."""

    class Replay(StreamHandler):
        def do_POST(self) -> None:
            reply = answer(self.body())
            calls = [
                {"index": index, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
                for index, call in enumerate(reply.tool_calls)
            ]
            self.start_stream()
            self.send_piece("", reasoning_content=reply.reasoning)
            self.send_piece(reply.text if calls and "/chat/" in self.path else reply.written, tool_calls=calls)
            self.send_piece("", reply.finish_reason)
            self.wfile.write(b"data: [DONE]\n\n")

    return Replay
