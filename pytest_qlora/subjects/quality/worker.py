"""Runs lm-evaluation-harness on the base or adapter as we load it. The prompts, decoding and metrics are lm-eval's."""

import contextlib
import json
import numbers
import os
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest, json_digest, text_digest
from pytest_qlora.core.text import nearest, some_of
from pytest_qlora.engine.worker.engine import Engine
from pytest_qlora.lab.worker import progress
from pytest_qlora.subjects.quality.evidence import (
    Benchmark,
    BenchmarkJob,
    BenchmarkRow,
    BenchmarkRows,
    BenchmarkSpec,
    FindBenchmarkJob,
)

_MEANS = ("mean", "nanmean")


def find(job: FindBenchmarkJob) -> Benchmark:
    """Find a task, load its documents, and return its digest, files and usable metrics."""
    if job.may_download:  # Workers are offline, but only the task knows which data set it needs.
        import datasets.config
        import huggingface_hub.constants

        huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = False
        datasets.config.HF_DATASETS_OFFLINE = False
    with _lm_eval_context(job.spec):
        name, manager = _look_up(job.spec)
        loaded = manager.load([_request(name, job.spec)])
        tasks, index = loaded["tasks"], manager.task_index
        if unsafe := [key for key, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)]:
            raise BadInput(f"{some_of(unsafe)} would run code that the model writes, which the gate does not do")
        entries = (index[key] for key in (name, *tasks, *loaded["groups"]) if key in index)
        configs = {Path(entry.yaml_path).resolve() for entry in entries if entry.yaml_path}
        files = sorted(configs | {code for file in configs for code in file.parent.glob("*.py")})
        version, of_each = metadata.version("lm_eval"), [_metrics(task) for task in tasks.values()]
        return Benchmark(
            name=name,
            digest=json_digest(
                [version, [file_digest(file) for file in files], [_content_digest(t) for t in tasks.values()]]
            ),
            version=version,
            files=list(map(str, files)),
            metrics=[metric for metric in of_each[0] if all(metric in metrics for metrics in of_each)],
        )


def run(job: BenchmarkJob) -> BenchmarkRows:
    """Evaluate the base or an adapter on a task, and return the result of each document."""
    engine = Engine(job.model, job.adapter.path if job.adapter else None)
    with _lm_eval_context(job.spec):
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        model = HFLM(
            pretrained=engine.model,
            tokenizer=engine.tokenizer,
            backend="causal",
            batch_size=job.batch_size,
            chat_template_args=job.chat_template_kwargs,
        )
        manager = _manager(sorted({Path(file).parent for file in job.benchmark.files}))
        tasks = manager.load([_request(job.benchmark.name, job.spec)])["tasks"]
        model.set_cache_hook(monitor := _Monitor(engine.model, tasks.values()))
        results = simple_evaluate(
            model, tasks=list(tasks.values()), task_manager=manager, bootstrap_iters=0, **job.options
        )
        rows = [row for name, task in tasks.items() for row in _rows(name, task, results["samples"][name])]
    return BenchmarkRows(rows=rows, finite=monitor.finite)


@contextlib.contextmanager
def _lm_eval_context(spec: BenchmarkSpec) -> Iterator[None]:
    """Run lm-eval's code in the project's folder, and report its failures as BadInput."""
    if not spec.trust_remote_code:  # Some tasks fetch their metric's code from the Hub as they are imported.
        os.environ["HF_EVALUATE_OFFLINE"] = "1"
    with contextlib.chdir(spec.root):
        try:
            yield
        except (BadInput, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A task is third-party config and code, which may fail in any way.
            raise BadInput(f'lm-eval failed on "{spec.task}": {type(error).__name__}: {str(error)[:400]}') from error


def _manager(folders: list[Path], *, everything: bool = False) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folders, include_defaults=everything)


def _look_up(spec: BenchmarkSpec) -> tuple[str, Any]:
    """Return the task's name and a TaskManager that knows it.

    Indexing all of lm-eval is slow, so that is tried last.
    """
    import lm_eval.tasks

    own, name, path = [Path(spec.include_path)] if spec.include_path else [], spec.task, Path(spec.task).expanduser()
    if path.is_file() or any(path.glob("**/*.yaml")):
        own.append(path if path.is_dir() else path.parent)
        index = _manager(own).task_index
        files = {key: Path(entry.yaml_path).resolve() for key, entry in index.items() if entry.yaml_path}
        names = [key for key, file in files.items() if file.is_relative_to(path.resolve())]
        if name not in names and len(names) != 1:
            found = f"the tasks {some_of(names, 6)}; name one, with the folder as include_path" if names else "no task"
            raise BadInput(f"{spec.task} contains {found}")
        name = name if name in names else names[0]
    shipped = Path(lm_eval.tasks.__file__).parent
    likely = [folder for folder in shipped.iterdir() if folder.is_dir() and name.startswith(folder.name)]
    if name in (manager := _manager([*likely, *own])).all_subtasks:
        return name, manager
    if name not in (manager := _manager(own, everything=True)).all_tasks:
        raise BadInput(f'lm-eval has no task "{name}"{nearest(name, manager.all_tasks)}')
    return name, manager


def _request(name: str, spec: BenchmarkSpec) -> str | dict[str, Any]:
    """Return what to ask lm-eval to load: the task's name, or a config that reads its documents from `spec.data`.

    That file serves as both the test and the few-shot split, so lm-eval never shows a document as its own example. The
    task is wrapped in a group, because only a group can override a task's settings.
    """
    if spec.data is None:
        return name
    file = Path(spec.data).expanduser()
    loader = {".csv": "csv", ".parquet": "parquet"}.get(file.suffix.lower(), "json")
    source = {"dataset_path": loader, "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(file)}}}
    splits = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    return {"group": "documents", "task": [{"task": name} | source | splits]}


def _content_digest(task: Any) -> str:
    """Return a digest of a task's config and documents."""
    parts = [task.dump_config(), list(task.eval_docs), list(task.fewshot_docs() or ())]
    return text_digest(json.dumps(parts, default=lambda value: getattr(value, "__name__", None) or str(value)))


def _metrics(task: Any) -> list[str]:
    """Return the task's metrics that are a mean over rows and where higher is better, as "metric,filter"."""
    filters = [entry["name"] for entry in task.config.filter_list or [{"name": "none"}]]
    means = [name for name, function in task.aggregation().items() if getattr(function, "__name__", "") in _MEANS]
    return [f"{name},{each}" for name in means if task.higher_is_better().get(name) for each in filters]


class _Monitor:
    """Reports progress, and detects logits that are not finite, which lm-eval would score without complaint."""

    def __init__(self, model: Any, tasks: Iterable[Any]) -> None:
        self.finite, self._answered, self._tasks = True, 0, tasks
        model.get_output_embeddings().register_forward_hook(self._check_logits)

    def _check_logits(self, module: Any, inputs: Any, logits: Any) -> None:
        self.finite = self.finite and bool(logits[:, -1].amax(dim=-1).isfinite().all())

    def add_partial(self, *_: object) -> None:
        """Count one answered request. lm-eval calls this method on a model's cache hook after each request."""
        self._answered += 1
        progress.report(self._answered, sum(len(task.instances) for task in self._tasks))


def _rows(name: str, task: Any, samples: list[dict[str, Any]]) -> Iterator[BenchmarkRow]:
    """Yield one row for each document. lm-eval logs a document once for each filter, so its metrics are merged."""
    metrics: dict[int, dict[str, float]] = {}
    for sample in samples:
        scores = {key: sample[key] for key in sample["metrics"] if isinstance(sample[key], numbers.Real | np.bool_)}
        metrics.setdefault(sample["doc_id"], {}).update(
            {f"{k},{sample['filter']}": float(v) for k, v in scores.items()}
        )
    for document, sample in sorted({sample["doc_id"]: sample for sample in samples}.items()):
        doc, target, replies = sample["doc"], sample["target"], [first for first, *_ in sample["resps"]]
        choices = task.doc_to_choice(doc) if task.OUTPUT_TYPE == "multiple_choice" else []
        asked = task.doc_to_text(doc)
        if choices and isinstance(asked, int):  # In such a task the choices are prompts, and `asked` is the right one.
            target = asked
        prompt = asked if isinstance(asked, str) else sample["arguments"][0][0]
        yield BenchmarkRow(
            task=name,
            document=document,
            prompt=prompt,
            reference=str(choices[target] if isinstance(target, int) and target < len(choices) else target),
            texts=[prompt, *(value for value in doc.values() if isinstance(value, str))],
            said=replies[0] if isinstance(replies[0], str) else None,
            choices={str(choice): float(reply[0]) for choice, reply in zip(choices, replies, strict=False)},
            metrics=metrics[document],
        )
