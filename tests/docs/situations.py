"""Each function prepares the files that a reader has before typing a page's commands, using the tiny test model."""

import csv
import os
import shutil
from pathlib import Path

import tomlkit

from pytest_qlora import cli
from pytest_qlora.subjects.preference.review import reviewed
from pytest_qlora.subjects.quality.starters import starters
from tests.support import tiny
from tests.support.project import QUALITY, REPOSITORY, SCORERS

OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.16 GiB. GPU 0 has a total capacity of 22.03 GiB "
    "of which 300.00 MiB is free. Including non-PyTorch memory, this process has 21.73 GiB memory in use. Of the "
    "allocated memory 16.00 GiB is allocated by PyTorch, and 5.40 GiB is reserved by PyTorch but unallocated.\n"
)
AXOLOTL = """
base_model: {base}
adapter: qlora
load_in_4bit: true
lora_r: 4
lora_alpha: 8
lora_target_linear: true
datasets:
  - path: train.jsonl
    type: chat_template
"""


def a_project(project):
    project.save()


def a_judged_project(project):
    assert project.gate().decision == "PROMOTE"


def a_project_with_a_release(project):
    a_judged_project(project)
    cli.build_app()(["promote"], standalone_mode=False)


def a_packaged_project(project):
    project.use(*QUALITY, "clean-load")
    a_judged_project(project)


def _no_project(project):
    (project.root / "qlora.toml").unlink(missing_ok=True)
    shutil.rmtree(project.root / "contracts")
    shutil.copy(project.root / "task.jsonl", project.root / "held-out.jsonl")


def an_adapter_and_its_task(project):
    project.copy_of_the_candidate("out/v3")
    project.write_rows("validation.jsonl", tiny.rows("sort", 400, 64))
    _no_project(project)


def checkpoints_and_production(project):
    project.recipe["training"]["max_steps"] = 300
    project.copy_of_the_candidate("out/checkpoint-600")
    project.recipe["training"]["max_steps"] = 2
    for folder in ("out/checkpoint-200", "other-run/checkpoint-900", "production"):
        project.copy_of_the_candidate(folder)
    project.write_rows("validation.jsonl", tiny.rows("sort", 400, 64))
    shutil.copy("task.jsonl", "test.jsonl")
    _no_project(project)


def starters_in_the_tiny_models_words(project):
    """Replace the starters' rows with rows that the tiny model can read.

    It knows none of the words in the real prompts. Its adapter answers them with the task's labels, and is rejected.
    """
    for at, starter in enumerate(starters()):
        rows = [
            row | {"keywords": [row["completion"]], "pattern": row["completion"], "topic": "words", "language": "en"}
            for row in tiny.rows(("copy", "last")[at % 2], 200, 376)
        ]
        project.write_rows(f"gate/fixtures/cohorts/{starter.name}.jsonl", rows)


def another_trainers_config(project):
    _no_project(project)
    project.write("qlora.yml", AXOLOTL.format(base=project.recipe["base"]["model"]))


def spreadsheets(project):
    """As in the page's output, a few rows of test.csv are in train.csv."""
    for name, start, count in (("train.csv", 0, 100), ("test.csv", 95, 30)):
        rows = [f"{row['prompt']},{row['completion']}\n" for row in tiny.rows("sort", start, count)]
        project.write(name, "".join(["text,category\n", *rows]))


def a_project_with_fixtures(project):
    (project.root / "fixtures").mkdir()
    project.save()


def a_project_with_a_review(project):
    project.use(*QUALITY, "human-review")
    project.recipe["review"] = {"rows": 50, "criteria": ["correct", "helpful"]}
    project.save()


def a_filled_review_sheet(project):
    """Write the verdicts.csv of a reviewer who prefers the adapter on every item."""
    sheet = reviewed(project.lab()).sheet
    with next(project.root.glob("review/**/*.csv")).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row, item in zip(rows, sheet.items, strict=True):
        better, worse = "ab" if item.adapter_is_a else "ba"
        row["a_is"] = "better" if item.adapter_is_a else "worse"
        for criterion in sheet.criteria:
            row |= {f"{criterion}_{better}": 5, f"{criterion}_{worse}": 2}
    with Path("verdicts.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def a_project_of_small_batches(project):
    project.recipe["training"]["per_device_train_batch_size"] = 1
    project.recipe["cohorts"] = {"task": project.recipe["cohorts"]["task"]}
    project.save()


def a_log_that_ran_out_of_memory(project):
    project.write("train.log", "{'loss': 1.9, 'epoch': 0.01}\n" + OUT_OF_MEMORY)


def another_authors_files(project):
    a_packaged_project(project)
    output = project.root / "qlora-out"
    shutil.copytree(project.root, "their-project", ignore=shutil.ignore_patterns("qlora-out", "their-*", ".*"))
    shutil.move(next(output.glob("packages/*")), "their-package")
    shutil.move(output / "receipt.json", "receipt.json")
    _no_project(project)


def _publish(folder, name):
    """Put a folder into the Hub cache in hub/. The tests run offline, so that cache stands in for the Hub."""
    repository, commit = Path("hub", f"models--{name.replace('/', '--')}"), "c0ffee" * 6 + "c0de"
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def adapters_here_and_on_the_hub(project):
    base, adapter = project.recipe["base"]["model"], project.copy_of_the_candidate("out/v3")
    project.edit("out/v3/adapter_config.json", base, "someone/tiny")
    _publish(base, "someone/tiny")
    _publish(adapter, "someone/their-adapter")
    Path("models/llama").mkdir(parents=True)
    shutil.copy(Path(base, "config.json"), "models/llama")
    _no_project(project)


def a_project_and_an_adapter(project):
    project.copy_of_the_candidate("out/v3")
    project.save()


def a_model_merged_elsewhere(project):
    """Copy a 16-bit merge in place of an AWQ model, because loading AWQ needs an extra package."""
    shutil.copytree("out/model-v3", "out/model-awq")


def a_project_to_export(project):
    """Nothing is left to do: the `router` fixture has made a project with a model that llama.cpp can run."""


def a_release_to_serve(project):
    """The recipe has no `[serving] url`, so only the server's rules are checked. Other tests start real servers."""
    project.use(*QUALITY, "clean-load")
    a_project_with_a_release(project)
    project.use("serving")
    project.save()


def the_contracts_on_training(project):
    project.use("data", "label-masks", "training-health", "resume")
    project.save()


def banking77_files(project):
    """The example's script, and two small CSV files in Banking77's format."""
    example = project.root / "examples/banking77"
    (example / "path/to/banking_data").mkdir(parents=True)
    shutil.copy(REPOSITORY / "examples/banking77/prepare.py", example)
    (project.root / "fixtures").mkdir()
    shutil.copy(REPOSITORY / "fixtures/train.jsonl", project.root / "fixtures")
    for name in ("train", "test"):
        rows = "".join(f"{name} question {number},change_pin\n" for number in range(8))
        (example / f"path/to/banking_data/{name}.csv").write_text(f"text,category\n{rows}", "utf-8")
    os.chdir(example)


def the_banking77_example(project):
    """The example's real contracts and recipes, with the tiny model and its rows in place of SmolLM2 and Banking77."""
    example = project.root / "examples/banking77"
    shutil.copytree(REPOSITORY / "examples/banking77/contracts", example / "contracts")
    (example / "data").mkdir()
    (example / "qlora-out").mkdir()
    (example / "qlora-out/candidates").symlink_to((project.root / "qlora-out/candidates").resolve())
    (project.root / "fixtures/cohorts").mkdir(parents=True)
    project.write("fixtures/scorers.py", SCORERS.replace("is_one_word", "has_the_format"))
    for tiny_name, name in (("safety", "knowledge"), ("language", "language"), ("format", "format")):
        shutil.copy(f"{tiny_name}.jsonl", f"fixtures/cohorts/{name}.jsonl")
    for name in ("train", "task"):
        shutil.copy(f"{name}.jsonl", example / "data")
    project.copy_of_the_candidate("examples/banking77/out/replay")
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    shutil.copy("train.jsonl", example / "data/no-replay.jsonl")
    project.copy_of_the_candidate("examples/banking77/out/no-replay")
    for name in ("qlora.toml", "no-replay.toml"):
        recipe = tomlkit.parse((REPOSITORY / "examples/banking77" / name).read_text("utf-8")).unwrap()
        recipe |= {table: project.recipe[table] for table in ("base", "quantization", "lora", "training")}
        for cohort in ("knowledge", "language"):
            recipe["cohorts"][cohort] = project.recipe["cohorts"]["language"] | {
                "data": recipe["cohorts"][cohort]["data"]
            }
        (example / name).write_text(tomlkit.dumps(recipe), "utf-8")
    _no_project(project)
    os.chdir(example)
