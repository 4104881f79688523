"""Compare our per-row scores on a benchmark cohort with lm-eval's own run of the same base and adapter.

Usage: python benchmarks/lm_eval_agreement.py BASE_FOLDER ADAPTER GSM8K_JSONL [--limit N]

lm-eval runs as a separate program and loads the model itself. It uses GSM8K_JSONL for every split of its gsm8k task.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval.tasks
import tomlkit

from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.validation import open_lab

BATCH_SIZE = 32


def own_run(work: Path, model_args: str, documents: Path, limit: int) -> subprocess.Popen[bytes]:
    task = {
        "include": str(Path(lm_eval.tasks.__file__).with_name("gsm8k") / "gsm8k.yaml"),
        "task": "gsm8k_file",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(documents)}},
        "training_split": None,
        "fewshot_split": "test",
    }
    work.mkdir()
    (work / "task.yaml").write_text(json.dumps(task))
    command = [sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args", model_args, "--log_samples"]
    command += ["--tasks", str(work / "task.yaml"), "--limit", str(limit), "--batch_size", str(BATCH_SIZE)]
    with (work / "log").open("wb") as log:
        return subprocess.Popen([*command, "--output_path", str(work)], stdout=log, stderr=log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("base", "adapter", "documents"):
        parser.add_argument(name, type=lambda given: Path(given).absolute())
    parser.add_argument("--limit", type=int, default=400)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        cohort = {"lm_eval": "gsm8k", "data": str(options.documents), "limit": options.limit, "batch_size": BATCH_SIZE}
        filters = ("strict-match", "flexible-extract")
        tables = {"base": {"model": str(options.base)}, "adapter": {"path": str(options.adapter)}}
        tables["cohorts"] = {name: cohort | {"metric": f"exact_match,{name}"} for name in filters}
        (work / "qlora.toml").write_text(tomlkit.dumps(tables))
        lab = open_lab(work / "qlora.toml")
        plain = f"pretrained={options.base},dtype={lab.dtype}"
        sides = {"base": plain, "adapter": f"{plain},peft={options.adapter}"}
        runs = {side: own_run(work / side, args, options.documents, options.limit) for side, args in sides.items()}
        ours = dict(Cohorts(lab))
        print(f"On {lab.machine.name}, in {lab.dtype}")
        for side, run in runs.items():
            if run.wait():
                sys.exit((work / side / "log").read_text()[-3000:])
            samples = list(map(json.loads, next((work / side).rglob("samples_*.jsonl")).read_text().splitlines()))
            for name, scores in ours.items():
                theirs = sorted((sample for sample in samples if sample["filter"] == name), key=lambda s: s["doc_id"])
                rows = list(zip((getattr(pair, side) for pair in scores.pairs), theirs, strict=True))
                print(
                    f"{side}, {name}: ours {sum(a.score for a, _ in rows):.0f} and lm-eval's "
                    f"{sum(b['exact_match'] for _, b in rows):.0f} right of {len(rows)}; "
                    f"{sum(a.score == b['exact_match'] for a, b in rows)} equal scores, "
                    f"{sum(a.text == b['resps'][0][0] for a, b in rows)} equal answers"
                )


if __name__ == "__main__":
    main()
