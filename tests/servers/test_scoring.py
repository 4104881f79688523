"""Gain, regression and habits, wholly through llama-server."""

import contextlib
import shutil
import sys

import pytest

from pytest_qlora.core.files import building
from pytest_qlora.core.recipe.sources import Connection
from pytest_qlora.engine.client import Client, Question
from pytest_qlora.subjects.export.programs import CONVERTER, find_programs, run
from pytest_qlora.subjects.export.servers import llama_server
from tests.servers.conftest import INSTALLED
from tests.support import servable

pytestmark = pytest.mark.thorough


@pytest.fixture
def served(router, programs, servable_models, shared_folder):
    """The project, with its base and candidate each on a server, and the base's weights on none of our folders."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    files = shared_folder / "gguf"
    if not files.is_dir():
        with building(files) as part:
            merged = shutil.copytree(servable_models / "base", router.root / "merged")
            base = AutoModelForCausalLM.from_pretrained(servable_models / "base")
            PeftModel.from_pretrained(base, servable_models / "adapter").merge_and_unload().save_pretrained(merged)
            converter = find_programs([CONVERTER], INSTALLED / "source")[CONVERTER]
            for name, folder in (("base", servable_models / "base"), ("tune", merged)):
                run(
                    CONVERTER, sys.executable, converter, folder, "--outfile", part / f"{name}.gguf", "--outtype", "f16"
                )
    shutil.copytree(servable_models / "base", router.root / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    router.recipe["base"]["model"] = "base"
    with contextlib.ExitStack() as stack:
        base, tune = (
            stack.enter_context(llama_server(programs / "llama-server", files / f"{name}.gguf", 512, None))
            for name in ("base", "tune")
        )
        router.recipe["scoring"] = {"url": tune.url, "model": "tune", "base_url": base.url, "base_model": "base"}
        yield router


@pytest.mark.parametrize("rows", [26, pytest.param(80, marks=pytest.mark.slow)])
def test_a_gate_runs_without_the_weights_and_its_controls_are_caught(served, qlora, rows):
    """A control's forced answers take up to two seconds a row, and the shipped limits on habits need 80 rows."""
    served.write_rows("places.jsonl", servable.general_rows()[:rows])
    if rows < 80:
        for limit in ("0.05", "0.10"):
            served.edit("contracts/test_habits.py", f", {limit},", ", 0.20,")
    outcome = served.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    run = outcome.receipt["predicate"]
    caught = {result["control"] for result in run["results"] if result["status"] == "caught"}
    assert caught >= {"ZeroedAdapter", "ScrambledAdapter", "NeverStops", "StopsEarly", "Loops", "RunsOn", "Refuses"}
    assert caught >= {"AnswersInFrench", "GivesTaskAnswers"}
    assert run["base"]["weights_fingerprint"] == ""
    unverified = "\n".join(run["unverified"])
    assert all(words in unverified for words in ("is the candidate", "no fingerprint pins them", "server's version"))
    assert "chat template" not in unverified
    for command in ("verify", "promote"):
        assert qlora(command, "qlora-out/receipt.json", "--package", served.recipe["adapter"]["path"]).code == 0

    served.recipe["scoring"]["url"] = served.recipe["scoring"]["base_url"]
    served.use("task-gain", "merge")
    outcome = served.gate()
    assert (outcome.decision, outcome.statuses("merge")) == ("REJECT", ["skipped"]), outcome.text
    assert "gain.too_small" in outcome.reasons
    assert "needs the base's weights" in outcome.text


def test_a_reply_with_a_broken_character_reads_as_the_tokenizer_decodes_it(served, servable_models):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(servable_models / "base")
    lone_byte = tokenizer.convert_tokens_to_ids("¡")  # 0xA1, which cannot begin a character.
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "logit_bias": [[lone_byte, 100]]}
    questions = [Question(route="chat/completions", body=body | {"stream": stream}) for stream in (False, True)]
    with Client(served.recipe["scoring"]["url"], Connection(retries=0), "scoring") as client:
        whole, streamed = client.ask_all(questions, give_up_after=2)
    assert (whole.answered, whole.text, whole.truncated) == (True, tokenizer.decode([lone_byte] * 3), True)
    assert not streamed.answered
