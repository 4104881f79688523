"""Reading a recipe, its defaults, and the errors for a base that cannot be found."""

import http.server
import os
import subprocess
import sys
import threading

import pytest

from pytest_qlora.core import defaults
from pytest_qlora.core.errors import BadRecipe
from pytest_qlora.core.recipe import Recipe, read_tables
from pytest_qlora.core.units import GiB, parse_size
from tests.support.project import REPOSITORY


def test_a_broken_recipe_lists_every_problem_with_the_nearest_key(project):
    recipe = project.recipe
    recipe["base"] = {"model": "someone/model", "revision": "main", "dtyp": "float32"}
    recipe["quantization"] |= {"bnb_4bit_quant_typ": "nf4", "bnb_4bit_compute_dtype": "bf16"}
    recipe["lora"] |= {"lora_aplha": 8, "r": 0}
    recipe["training"] |= {"learning_rte": 1, "optim": "adamw_torhc", "max_steps": "ten", "push_to_hub": True}
    recipe["trainer"]["build"] = "training/sft.py:build_traner"
    recipe["data"]["train"] = "gone.jsonl"
    recipe["cohorts"]["task"] |= {"scorer": "exat", "max_new_token": 4}
    recipe["target"] = {"gpu": "L44", "capacity": "16"}
    recipe["traning"] = {}
    outcome = project.run()
    assert outcome.code == 4
    for expected in (
        "qlora.toml has 17 problems:",
        'base.dtyp: unknown key; did you mean "dtype"?',
        'base.revision: "main" can move; pin a 40-character commit',
        'quantization.bnb_4bit_quant_typ: unknown key; did you mean "bnb_4bit_quant_type"?',
        "quantization.bnb_4bit_compute_dtype: should be one of bfloat16",
        'lora.lora_aplha: unknown key; did you mean "lora_alpha"?',
        "lora.r: should be a whole number above zero",
        'training.learning_rte: unknown key; did you mean "learning_rate"?',
        'training.optim: "adamw_torhc" is not a valid choice; did you mean "adamw_torch"?',
        "training.max_steps: should be a valid integer",
        "training.push_to_hub: would publish",
        'trainer.build: training/sft.py defines no "build_traner"; did you mean "build_trainer"?',
        "data.train: no such file: gone.jsonl",
        'cohorts.task.scorer: unknown scorer "exat"; did you mean "exact"?',
        'cohorts.task.max_new_token: unknown key; did you mean "max_new_tokens"?',
        'target.gpu: unknown card "L44"; give its size alone',
        'target.capacity: "16" is not a size',
        'traning: unknown table; did you mean "training"?',
    ):
        assert expected in outcome.text


def test_a_missing_table_is_an_error_only_if_a_required_contract_reads_it(project):
    del project.recipe["data"]
    assert "data: missing; training a candidate" in project.run().text


def test_a_card_without_bf16_is_named_before_anything_loads(project):
    project.recipe["target"] = {"gpu": "T4"}
    project.recipe["training"]["bf16"] = True
    assert "training.bf16: the T4 has no bfloat16; set fp16 = true" in project.run().text


@pytest.mark.parametrize(
    ("device", "bf16", "dtype"), [("cpu", True, "float32"), ("cuda", True, "bfloat16"), ("cuda", False, "float16")]
)
def test_defaults_suit_the_device(device, bf16, dtype):
    recipe = Recipe.model_validate({"base": {"model": "m"}, "quantization": {"load_in_4bit": True}})
    assert defaults.model_dtype(recipe, device, bf16=bf16) == dtype
    assert defaults.quantization_settings(recipe, dtype)["bnb_4bit_compute_dtype"] == dtype
    training = defaults.training_settings(recipe, device, dtype)
    assert (training["bf16"], training["fp16"]) == (dtype == "bfloat16", dtype == "float16")
    assert training.get("use_cpu", False) is (device == "cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = (REPOSITORY / "qlora.toml").read_text()
    (tmp_path / "qlora.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_tables(tmp_path / "qlora.toml") == read_tables(REPOSITORY / "qlora.toml")


def test_bad_toml_names_the_line(tmp_path):
    (tmp_path / "qlora.toml").write_text("[base]\nmodel = unquoted\n")
    with pytest.raises(BadRecipe, match="line 2"):
        read_tables(tmp_path / "qlora.toml")


def test_sizes_keep_their_units():
    assert (parse_size("16 GiB"), parse_size("16GB"), parse_size("0.5 gib")) == (16 * GiB, 16 * 10**9, GiB // 2)


class Hub(http.server.BaseHTTPRequestHandler):
    """A local stand-in for the Hub, which chooses its error by the name of the model."""

    def do_HEAD(self):
        status, code = {
            "gated": (401, "GatedRepo"),
            "absent": (404, "RepoNotFound"),
            "moved": (404, "RevisionNotFound"),
        }[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_missing_gated_or_offline_model_says_which(tmp_path):
    script = (
        "import sys, pathlib\n"
        "from pytest_qlora.data.base_files import find_base\n"
        "for name in sys.argv[1:]:\n"
        "    try: find_base(name, 'a' * 40, pathlib.Path())\n"
        "    except Exception as error: print(error)\n"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}

        def ask(*names, offline):
            command = [sys.executable, "-c", script, *names]
            return subprocess.check_output(
                command, env=environment | {"HF_HUB_OFFLINE": offline}, text=True
            ).splitlines()

        gated, absent, moved, folder = ask("a/gated", "a/absent", "a/moved", "./nowhere", offline="0")
        (offline,) = ask("a/gated", offline="1")
        hub.shutdown()
    assert "is gated" in gated
    assert "is missing" in absent
    assert "revision" in moved
    assert "no such folder" in folder
    assert "offline" in offline
