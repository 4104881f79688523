"""Run the manual's commands as they are written, and check that its TOML examples are valid in a recipe.

Every command in a shell block must be in `WALKS`, which runs it on a tiny model, or in `NOT_RUN`, with a reason.
"""

import re
import shlex
import tomllib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_qlora.core.errors import BadRecipe
from pytest_qlora.core.recipe import LIBRARY_TABLES, parse_recipe
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.validation import library_problems
from tests.docs import pages, shell, situations
from tests.servers.conftest import exports, ollama_settings, programs, router, servable_models  # noqa: F401
from tests.support.project import REPOSITORY


def substitutions(tiny_base):
    """Words of the manual that the test replaces. Every other word is typed as the manual has it."""
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": tiny_base,
        "Qwen/Qwen2.5-7B": tiny_base,
        "Qwen/Qwen2.5-7B-Instruct": tiny_base,
        "../llama.cpp": REPOSITORY / ".servers/source",
    }


@dataclass(frozen=True)
class Run:
    """A command of the manual, text that it must print, and its exit status."""

    command: str
    prints: str = ""
    status: int = 0


def walk(page, *steps, slow=False, thorough=False, fixture="project"):
    """A test case that follows one page from top to bottom. `fixture` names the fixture that sets up its project.

    Each step is a `Run`, or a function from `situations` that prepares files as the reader would by hand.
    """
    name = f"{page.removeprefix('docs/')}-{steps[0].__name__}"
    marks = [pytest.mark.slow] * slow + [pytest.mark.thorough] * thorough
    return pytest.param(page, steps, fixture, id=name, marks=marks)


GATE = Run("pytest contracts/ --qlora-gate", "PROMOTE:")
COLUMNS = "--column prompt=text --column completion=category"
BANKING77 = "examples/banking77/README.md"

WALKS = [
    walk(
        "README.md",
        situations.an_adapter_and_its_task,
        Run('qlora plan Qwen/Qwen2.5-7B-Instruct --gpu "RTX 3060"', "fits:"),
        Run("qlora compare out/v3 --task validation.jsonl", "best: v3"),
        Run("qlora init gate --adapter out/v3 --task held-out.jsonl", "Next: cd gate"),
        Run("cd gate"),
        situations.starters_in_the_tiny_models_words,
        GATE,
        Run("qlora promote", "v1 is current"),
        slow=True,
    ),
    walk(
        "docs/judge-an-adapter.md",
        situations.checkpoints_and_production,
        Run(
            "qlora init gate --adapter out/checkpoint-600 --task test.jsonl --train train.jsonl --at-least 0.85 "
            "--against production --single-purpose",
            "Next: cd gate",
        ),
        Run("cd gate"),
        situations.starters_in_the_tiny_models_words,
        GATE,
        thorough=True,
    ),
    walk(
        "docs/judge-an-adapter.md",
        situations.a_project,
        Run("qlora add task-floor --at-least 0.85 --each-class-at-least 0.5 --each-field-at-least 0.8", "Wrote"),
        Run("qlora add baselines --against promoted --few-shot 8", "now requires baselines"),
        Run("qlora add human-review", "now requires human-review"),
    ),
    walk(
        "docs/judge-an-adapter.md",
        situations.a_project_with_a_review,
        Run("qlora review", "50 items to review"),
        situations.a_filled_review_sheet,
        Run("qlora review --import verdicts.csv --reviewer ana", "HELD: win rate"),
        GATE,
    ),
    walk(
        "docs/choose-a-checkpoint.md",
        situations.checkpoints_and_production,
        Run(
            "qlora compare out --task validation.jsonl --train train.jsonl --against production --few-shot 8 "
            "--html compare.html",
            "best: checkpoint-600",
        ),
        Run("qlora compare out other-run/checkpoint-900 --task validation.jsonl --json", '"best": "checkpoint-600"'),
        thorough=True,
    ),
    walk(
        "docs/check-before-training.md",
        situations.spreadsheets,
        Run(
            f"qlora data train.csv --base HuggingFaceTB/SmolLM2-135M-Instruct --against test.csv {COLUMNS}",
            "VIOLATED: data.leakage: 5 of 30 rows",
            status=1,
        ),
        Run(f"qlora split train.csv --out data {COLUMNS}", "validation.jsonl"),
    ),
    walk(
        "docs/check-before-training.md",
        situations.another_trainers_config,
        Run("qlora init gate --from qlora.yml --task held-out.jsonl", "Next: cd gate"),
    ),
    walk(
        "docs/check-before-training.md",
        situations.the_contracts_on_training,
        Run(
            "pytest contracts/test_data.py contracts/test_label_masks.py contracts/test_training_health.py "
            "contracts/test_resume.py",
            "resume.adapter_lost",
        ),
        slow=True,
    ),
    walk(
        "docs/check-before-training.md",
        situations.a_project_with_fixtures,
        Run("qlora replay fixtures/mixed.jsonl --mix", "[data] train"),
    ),
    walk(
        "docs/plan-memory.md",
        situations.a_project,
        Run("qlora plan Qwen/Qwen2.5-7B --gpu L4", "fits:"),
        Run("qlora plan", "fits:"),
        Run("qlora plan --set training.max_length=8192 --set lora.use_dora=true", "8192"),
        Run('qlora plan --gpu "RTX 3060 12GB" --set training.use_liger_kernel=true', "on 3060-12GB"),
        Run("qlora plan --gpu 2x3090 --trainer dpo", "on each of 2x3090"),
        slow=True,
    ),
    walk(
        "docs/plan-memory.md",
        situations.a_project_of_small_batches,
        Run("qlora sweep training.max_length=512,1024,2048", "tokens/s"),
        Run('qlora sweep "lora.target_modules=[q_proj,v_proj],all-linear"', "['q_proj', 'v_proj']"),
        slow=True,
    ),
    walk(
        "docs/plan-memory.md",
        situations.a_log_that_ran_out_of_memory,
        Run("qlora explain-oom train.log", "fragmentation"),
    ),
    walk(
        "docs/ship.md",
        situations.a_project_with_a_release,
        GATE,
        Run("qlora promote", "v2 is current"),
        Run("qlora history", "* v2"),
        Run("qlora rollback", "v1 is current"),
    ),
    walk("docs/ship.md", situations.a_project, Run("qlora merge out/model", "the model is in out/model"), slow=True),
    walk(
        "docs/ship.md",
        situations.a_project_to_export,
        Run("qlora export --gguf Q8_0 --output out/gguf --llama-cpp ../llama.cpp", "HELD: Q8_0 through llama-server"),
        Run("qlora export --gguf Q8_0 --ollama router --llama-cpp ../llama.cpp", "HELD: Q8_0 through"),
        fixture="router",
        slow=True,
    ),
    walk(
        "docs/ship.md",
        situations.a_release_to_serve,
        Run("pytest contracts/test_serving.py --qlora-adapter qlora-out/releases/current", "accepts this adapter"),
        slow=True,
    ),
    walk(
        "docs/gate-in-ci.md",
        situations.a_project,
        Run("pytest contracts/ --qlora-gate --junitxml results.xml", "PROMOTE:"),
        Run("qlora report --format markdown", "## qlora: PROMOTE"),
        Run("qlora init --workflow", "Wrote 2 files"),
    ),
    walk(
        "docs/gate-in-ci.md",
        situations.a_judged_project,
        Run("pytest contracts/ --qlora-gate -n auto", "PROMOTE:"),
        slow=True,
    ),
    walk(
        "docs/review-a-receipt.md",
        situations.a_project_with_a_release,
        Run("qlora verify", "VERIFIED: the decision is PROMOTE"),
        Run("qlora report", "report.html"),
        Run("qlora diff"),
        Run("qlora keygen release", "release.pub"),
        Run("qlora sign --key release.key", "qlora-out/receipt.dsse.json"),
        Run("qlora verify --key release.pub", "signed by:"),
    ),
    walk(
        "docs/review-a-receipt.md",
        situations.another_authors_files,
        Run(
            "qlora verify receipt.json --rerun --project their-project --package their-package",
            "the environment is identical",
        ),
        slow=True,
    ),
    walk("docs/install.md", situations.a_project, Run("qlora doctor", "HELD:")),
    walk("docs/recipe.md", situations.a_project, Run("qlora schema > qlora.schema.json", '"title": "qlora.toml"')),
    walk(
        "docs/commands.md",
        situations.adapters_here_and_on_the_hub,
        Run("qlora check out/v3", "HELD:"),
        Run("qlora check someone/their-adapter --revision main --json", '"status": "held"'),
        Run("qlora check out/v3 --base models/llama", "HELD:"),
        slow=True,
    ),
    walk(
        "docs/commands.md",
        situations.a_project_and_an_adapter,
        Run("qlora merge out/model-v3 --adapter out/v3 --into original --dtype float16", "merge.other_precision"),
        situations.a_model_merged_elsewhere,
        Run("qlora merge --judge out/model-awq", "HELD:"),
        slow=True,
    ),
    walk(BANKING77, situations.banking77_files, Run("python prepare.py path/to/banking_data", "task.jsonl: 8 rows")),
    walk(
        BANKING77,
        situations.the_banking77_example,
        Run("pytest contracts --qlora-gate", "PROMOTE:"),
        Run("pytest contracts --qlora-gate --qlora-recipe no-replay.toml", "REJECT:", status=1),
        Run("pytest contracts --qlora-gate --qlora-adapter out/replay", "PROMOTE:"),
        Run(
            "pytest contracts --qlora-gate --qlora-recipe no-replay.toml --qlora-adapter out/no-replay",
            "REJECT:",
            status=1,
        ),
        slow=True,
    ),
]

INSTALLS = "installs packages"
TRAINS = "downloads a real model and trains it"
NOT_RUN = {
    ("README.md", "pip install ."): INSTALLS,
    ("README.md", "make demo"): TRAINS,
    ("README.md", "make test"): "runs this test suite",
    ("CONTRIBUTING.md", "make hooks"): INSTALLS,
    ("CONTRIBUTING.md", "make check"): "runs this test suite",
    ("docs/install.md", "pip install git+file:///path/to/pytest-qlora"): INSTALLS,
    (
        "docs/gate-in-ci.md",
        "pytest contracts/ --qlora-gate --dist load --tx ssh=gpu1//python=/srv/venv/bin/python//chdir=/srv/tune "
        "--tx ssh=gpu2//python=/srv/venv/bin/python//chdir=/srv/tune",
    ): "needs two hosts over SSH",
    (
        "docs/zoo.md",
        "python benchmarks/zoo.py --base HuggingFaceTB/SmolLM2-1.7B-Instruct --task held-out.jsonl --train train.jsonl",
    ): TRAINS,
    (BANKING77, "python train_router.py path/to/banking_data"): TRAINS,
    (BANKING77, "python train_router.py path/to/banking_data --steps 150 --output production"): TRAINS,
    (BANKING77, "python train_with_trl.py data/train.jsonl out/replay"): TRAINS,
    (BANKING77, "python train_with_trl.py data/no-replay.jsonl out/no-replay"): TRAINS,
}
"""The commands that no walk runs, each with the reason. They are still parsed."""

DOCUMENTED = [(page, command) for page in pages.PAGES for command in shell.commands(page)]


@pytest.mark.parametrize(("page", "steps", "fixture"), WALKS)
def test_commands_run_as_written(page, steps, fixture, project, tiny_base, monkeypatch, request):
    request.getfixturevalue(fixture)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(project.root / "hub"))
    typed = shell.Shell(project.pytester, monkeypatch, substitutions(tiny_base))
    in_order = iter(shell.commands(page))
    for step in steps:
        if isinstance(step, Run):
            assert step.command in in_order, f"{page} does not have this command here"
            status, printed = typed.run(step.command)
            assert (status, step.prints in printed) == (step.status, True), f"$ {step.command}\n{printed}"
        else:
            step(project)


def test_every_command_is_run_or_has_a_reason_not_to_be():
    walks = [param.values for param in WALKS]
    run = [(page, step.command) for page, steps, _ in walks for step in steps if isinstance(step, Run)]
    documented, known = Counter(DOCUMENTED), Counter([*run, *NOT_RUN])
    assert list(documented - known) == [], "add these to WALKS or to NOT_RUN"
    assert list(known - documented) == [], "these are no longer in the manual"


def test_every_substitution_is_used():
    assert set(substitutions(None)) <= {word for _, command in DOCUMENTED for word in shlex.split(command)}


@pytest.mark.parametrize("page", pages.PAGES)
def test_commands_appear_only_in_shell_blocks(page):
    for language, text in pages.blocks(page):
        assert language in shell.SHELLS + shell.OTHER_LANGUAGES, f"name the language of:\n{text}"
        if language in shell.SHELLS:
            assert shell.commands_in(language, text), f"a console block's commands start with `$ `:\n{text}"
        else:
            assert not re.search(r"(?m)^(\$ |qlora |pytest )", text), f"this belongs in a shell block:\n{text}"


def parse(page, command, pytester):
    """Raise if the program's own parser rejects the arguments, or if the target or script does not exist."""
    program, arguments, _ = shell.split(command)
    if program == "qlora":
        subcommand, rest = shell.subcommand(arguments)
        subcommand.make_context("qlora", rest)
    elif program == "pytest":
        pytester.parseconfig(*arguments)
    elif program == "make":
        makefile = (REPOSITORY / "Makefile").read_text()
        variables = {f"{name}=" for name in re.findall(r"\$\((\w+)\)", makefile)}
        targets = set(re.findall(r"(?m)^([\w-]+):", makefile))
        assert {re.sub(r"=.*", "=", argument) for argument in arguments} <= targets | variables
    elif program == "python":
        assert any((folder / arguments[0]).is_file() for folder in (REPOSITORY, (REPOSITORY / page).parent)), command
    elif program == "pip":
        assert arguments[0] == "install"
    else:
        assert program == "cd"


@pytest.mark.parametrize("page", sorted({page for page, _ in DOCUMENTED}))
def test_every_command_parses(page, pytester):
    """This also covers the commands that are never run, and those that only the slow tests run."""
    for command in shell.commands(page):
        parse(page, command, pytester)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("qlora plan --card L4", "No such option"),
        ("qlora plot", "there is no command plot"),
        ("qlora init --quantization nf5", "nf5"),
        ("pytest contracts/ --qlora-gates", "unrecognized arguments"),
        ("make dome", "dome"),
    ],
)
def test_a_wrong_command_does_not_parse(command, complaint, pytester):
    with pytest.raises(Exception, match=complaint):
        parse("README.md", command, pytester)


@pytest.mark.parametrize("page", pages.PAGES)
def test_commands_mentioned_in_prose_have_real_flags(page, pytester):
    """These commands have placeholders or missing arguments, so they cannot be run."""
    mentioned = {command for span in pages.code_spans(page) for command in shell.commands_in("sh", span)}
    for command in sorted(mentioned):
        if command.startswith("qlora "):
            subcommand, rest = shell.subcommand(re.sub(r"[][]", "", command).split()[1:])
            flags = {flag for option in subcommand.params for flag in (*option.opts, *option.secondary_opts)}
            assert {word for word in rest if word.startswith("-")} <= flags | {"--help"}, command
        elif command.startswith(("pytest ", "make ", "python benchmarks/")):
            parse(page, command, pytester)


def recipe_problems(fragment, request):
    tables = {"base": {"model": "any"}} | tomllib.loads(fragment)
    try:
        recipe = parse_recipe(tables, Path("qlora.toml"))
    except BadRecipe as error:
        return [str(error)]
    if not tables.keys() & set(LIBRARY_TABLES):
        return []
    # Only the training libraries know the keys of these tables, so a worker process has to check them.
    return library_problems(Lab(recipe.at(request.getfixturevalue("project").save())))


@pytest.mark.parametrize(
    "fragment",
    [
        pytest.param(text, id=page)
        for page in pages.PAGES
        for language, text in pages.blocks(page)
        if language == "toml"
    ],
)
def test_toml_examples_have_real_recipe_keys(fragment, request):
    assert recipe_problems(fragment, request) == []


@pytest.mark.parametrize("table", ["[receipt]", "[cohorts.task]\ndata = 'rows.jsonl'", "[lora]"])
def test_an_unknown_recipe_key_is_reported(table, request):
    assert "invented: unknown key" in "".join(recipe_problems(f"{table}\ninvented = 1", request))
