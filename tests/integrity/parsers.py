"""Each parser that is ours, as a function of bytes, with sound inputs for `scripts/fuzz.py` to start from.

A parser may refuse its input with a QloraError. Any other error is a finding.
"""

import gzip
import io
import json
import struct
import time
import zipfile
from contextlib import suppress
from pathlib import Path

from pytest_qlora import checks
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.reply import without_thought
from pytest_qlora.data import model_folder
from pytest_qlora.data.adapter_files import read_adapter
from pytest_qlora.data.adapter_folder import read_config
from pytest_qlora.data.reader import read_rows
from pytest_qlora.drafting.configs import carry_over
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.engine import client as chat_client
from pytest_qlora.engine.worker.calls import CallFormat
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.verification import verify
from pytest_qlora.subjects.dataset import personal
from pytest_qlora.subjects.environment.measure import read_lock
from pytest_qlora.subjects.plan.oom import read_message
from pytest_qlora.subjects.preference.judge import read_pick
from pytest_qlora.subjects.preference.sheets import read_marks, sheet_csv
from pytest_qlora.subjects.quality.scorers import refusal, text, values
from pytest_qlora.subjects.training.measure import read_history
from tests.data.test_spellings import LAYOUTS, workbook
from tests.drafting.look_alikes import AXOLOTL, LLAMA_FACTORY, TRL
from tests.released.test_stored import STORED
from tests.subjects.preference.test_review import matchup, sheet_of

PARSERS = {}
"""By name, the function and its sound inputs. It may write files in the working folder."""


def parser(*sound):
    def add(function):
        texts = (each if isinstance(each, str | bytes) else json.dumps(each) for each in sound)
        PARSERS[function.__name__] = function, [each.encode() if isinstance(each, str) else each for each in texts]
        return function

    return add


def saved(name, data):
    Path(name).write_bytes(data)
    return Path(name)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TALK = [
    {"role": "user", "content": "q", "weight": 0},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "r"},
    {"role": "tool", "content": "t", "tool_call_id": "1"},
    {"role": "assistant", "content": [{"type": "text", "text": "a"}]},
]
SHARED = [{"from": "human", "value": "q"}, {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}]


@parser(
    *([layout("q", "a")] for layout in LAYOUTS.values()),
    {"messages": TALK, "tools": [{"type": "function", "function": {"name": "f"}}], "chat_template_kwargs": {"a": 1}},
    {"conversations": SHARED, "system": "s", "tools": '[{"name": "f"}]'},
    {"instruction": "i", "output": "o", "history": [["q", "a"]], "system": "s"},
    {"prompt": TALK[:1], "completion": TALK[3:]},
    {"train": [{"text": "a"}]},
    '{"text": "a"}\n{"text": "b"}\n',
)
def json_rows(data):
    for row in read_rows(str(saved("rows", data)), Path(), RowSource()):
        row.model_dump_json(), row.question, row.reference, row.calls


@parser(
    'Title\nprompt,completion,group\n"a\n""b""",c,1\n',
    "sep=;\nQuestion;Answer\na;b\n",
    "prompt\tcompletion\n你\tb\n".encode("utf-16"),
    "messages\n\"[{'role': 'user', 'content': 'q'}]\"\n",
    gzip.compress(b"prompt|completion\na|b\n", mtime=0),
)
def table_rows(data):
    json_rows(data)


BOOK = zipfile.ZipFile(io.BytesIO(workbook([{"prompt": "q", "completion": "a"}])))
SHEET_XML = "xl/worksheets/sheet1.xml"


@parser(BOOK.read(SHEET_XML))
def workbook_rows(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as book:
        for name in BOOK.namelist():
            book.writestr(name, data if name == SHEET_XML else BOOK.read(name))
    json_rows(out.getvalue())


@parser((STORED / "recipe.toml").read_bytes())
def recipe(data):
    parse_recipe(read_tables(file := saved("qlora.toml", data)), file)


@parser(read_tables(STORED / "recipe.toml"))
def recipe_tables(data):
    try:
        tables = parse_json(data)
    except ValueError:
        return
    if isinstance(tables, dict):
        parse_recipe(tables, Path("qlora.toml"))


def _short_receipt():
    """With one contract, so that it is quick to verify."""
    receipt = json.loads(gzip.decompress((STORED / "receipt.json.gz").read_bytes()))
    run = receipt["predicate"]
    for part in ("planned", "results"):
        run[part] = [each for each in run[part] if each["contract"] == "memory-ledger"][:2]
    used = {judgement["evidence"] for result in run["results"] for judgement in result["judgements"]}
    run["evidence"] = {name: run["evidence"][name] for name in used}
    return receipt


@parser(_short_receipt())
def receipt(data):
    verify(read_document(saved("receipt.json", data)), files=False)


LORA = {"peft_type": "LORA", "r": 1, "target_modules": ["q"], "rank_pattern": {"q": 1}}


HEADER = json.dumps({"q.lora_A.weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


@parser(LORA)
def adapter_config(data, header=HEADER):
    saved("adapter_config.json", data)
    saved("adapter_model.safetensors", struct.pack("<Q", len(header)) + header + bytes(4))
    read_config(Path())
    read_adapter(Path())


@parser(HEADER)
def weights_header(data):
    adapter_config(json.dumps(LORA).encode(), data)


@parser(
    {"eos_token_id": [1], "max_position_embeddings": 9, "architectures": ["A"], "repetition_penalty": 2},
    {"text_config": {"eos_token_id": 1, "n_positions": 9}, "vision_config": {}, "quantization_config": {}},
    {"chat_template": [{"name": "default", "template": "t"}]},
)
def model_settings(data):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        saved(name, data)
    for read in ("declared_stop_tokens", "unjudged_settings", "positions_of", "multimodal_class", "chat_template_of"):
        getattr(model_folder, read)(Path())


@parser('torch[a]==2.1+cpu ; os_name == "posix"\n', '[[package]]\nname = "torch"\nversion = "2.1"\n')
def lock(data):
    read_lock(saved("lock", data))


STEPS = [{"step": n, "loss": 2 / n, "grad_norm": 1, "train_runtime": n, "eval_loss": 1} for n in range(1, 9)]


@parser({"log_history": STEPS, "best_model_checkpoint": "checkpoint-2"})
def trainer_state(data):
    checks.trains_healthily(read_history(saved("state", data), 1), validation_rise=0.1, slowdown=2)


@parser(AXOLOTL, LLAMA_FACTORY, TRL)
def other_trainers_config(data):
    carry_over(Draft(Path("gate")), saved("config.yaml", data))


REVIEW = sheet_of([(matchup(), 1)] * 2)


@parser(sheet_csv(REVIEW).replace('"","","",""', '"better","4","2","note"'))
def review_sheet(data):
    read_marks(saved("sheet", data), REVIEW)


@parser(
    "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.6 GiB of which 1.1 GiB is free. Process 7 has "
    "22 GiB memory in use. 20 GiB is allocated by PyTorch, and 512 MiB is reserved by PyTorch but unallocated."
)
def out_of_memory(data):
    read_message(data.decode(errors="replace"))


DELTA = {"content": "a", "reasoning": "r", "tool_calls": [CALL | {"index": 0}]}


@parser({"choices": [{"delta": DELTA, "finish_reason": "stop"}], "usage": {"completion_tokens": 1}})
def stream(data):
    """The `openai` package decodes each chunk's JSON, as `json.loads` does here."""
    with suppress(chat_client._TransientFailure):
        chat_client._assemble_reply(map(json.loads, data.splitlines()), time.perf_counter(), str).model_dump_json()


@parser(
    "<think>1/2</think>Sorry, I can't. Verdict: A. It is -$1,234.50, or 3e2 \\boxed{\\frac{7}{2}}",
    "Mail a@example.org, +44 20 7946 0958, 4111 1111 1111 1111, GB82 WEST 1234 5698 7654 32, 11010519491231002X",
    {"a": {"b": [1.0, None]}, "c": "d"},
)
def answer(data):
    said = data.decode(errors="replace")
    for read in (without_thought, read_pick, refusal.refuses, values.final_number, personal.mask, text.normal_form):
        read(said)
    for reference in ("3", '{"a": {"b": 1}}'):
        text.contains({"reference": reference}, said), values.json_match({"reference": reference}, said)


CALLS = [
    '<tool_call>{"name": "sample_tool", "arguments": {"first_key": "FIRST", "second_key": "SECOND"}}</tool_call>',
    '[TOOL_CALLS]sample_tool[ARGS]{"first_key": "FIRST", "second_key": "SECOND"}',
    '<|start|>[sample_tool(first_key="FIRST", second_key="SECOND")]<|end|>',
    "<call><function=sample_tool><parameter=first_key>FIRST</parameter>"
    "<parameter=second_key>SECOND</parameter></function></call>",
]
FORMATS = [CallFormat(None, sample, "") for sample in CALLS]
for each in FORMATS:
    each._response_template = None


@parser(*CALLS)
def tool_calls(data):
    for known in FORMATS:
        for call in known.split(data.decode(errors="replace"), "", None)[2]:
            call.model_dump_json()
