"""lm-evaluation-harness on our load of base or adapter. The prompts, the decoding and the metrics are all its own."""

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


@contextlib.contextmanager
def _as_lm_eval_runs(spec: BenchmarkSpec) -> Iterator[None]:
    if not spec.trust_remote_code:  # Some tasks fetch their metric's code from the Hub as they are imported.
        os.environ["HF_EVALUATE_OFFLINE"] = "1"
    with contextlib.chdir(spec.root):
        try:
            yield
        except (BadInput, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A task is a stranger's config and code, which may fail in any way.
            raise BadInput(f'lm-eval failed on "{spec.task}": {type(error).__name__}: {str(error)[:400]}') from error


def _manager(folders: list[Path], *, everything: bool = False) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folders, include_defaults=everything)


def _look_up(spec: BenchmarkSpec) -> tuple[str, Any]:
    """The task's name, and an index that has it. Indexing all of lm-eval's tasks is slow, so that comes last."""
    import lm_eval.tasks

    own, name, path = [Path(spec.include_path)] if spec.include_path else [], spec.task, Path(spec.task).expanduser()
    if path.is_file() or any(path.glob("**/*.yaml")):
        own.append(path if path.is_dir() else path.parent)
        index = _manager(own).task_index
        files = {key: Path(entry.yaml_path).resolve() for key, entry in index.items() if entry.yaml_path}
        names = [key for key, file in files.items() if file.is_relative_to(path.resolve())]
        if name not in names and len(names) != 1:
            found = f"the tasks {some_of(names, 6)}; name one, with the folder as include_path" if names else "no task"
            raise BadInput(f"{spec.task} holds {found}")
        name = name if name in names else names[0]
    shipped = Path(lm_eval.tasks.__file__).parent
    likely = [folder for folder in shipped.iterdir() if folder.is_dir() and name.startswith(folder.name)]
    if name in (manager := _manager([*likely, *own])).all_subtasks:
        return name, manager
    if name not in (manager := _manager(own, everything=True)).all_tasks:
        raise BadInput(f'lm-eval has no task "{name}"{nearest(name, manager.all_tasks)}')
    return name, manager


def _request(name: str, spec: BenchmarkSpec) -> str | dict[str, Any]:
    """With `data`, that file is every split, and a document is never its own example. Only a group can override."""
    if spec.data is None:
        return name
    file = Path(spec.data).expanduser()
    loader = {".csv": "csv", ".parquet": "parquet"}.get(file.suffix.lower(), "json")
    source = {"dataset_path": loader, "dataset_name": None, "dataset_kwargs": {"data_files": {"test": str(file)}}}
    splits = {"training_split": None, "validation_split": None, "test_split": "test", "fewshot_split": "test"}
    return {"group": "documents", "task": [{"task": name} | source | splits]}


def find(job: FindBenchmarkJob) -> Benchmark:
    if job.may_download:  # Workers are offline, but only the task knows which data set it needs.
        import datasets.config
        import huggingface_hub.constants

        huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = False
        datasets.config.HF_DATASETS_OFFLINE = False
    with _as_lm_eval_runs(job.spec):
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
            digest=json_digest([version, [file_digest(file) for file in files], [_content(t) for t in tasks.values()]]),
            version=version,
            files=list(map(str, files)),
            metrics=[metric for metric in of_each[0] if all(metric in metrics for metrics in of_each)],
        )


def _content(task: Any) -> str:
    parts = [task.dump_config(), list(task.eval_docs), list(task.fewshot_docs() or ())]
    return text_digest(json.dumps(parts, default=lambda value: getattr(value, "__name__", None) or str(value)))


def _metrics(task: Any) -> list[str]:
    filters = [entry["name"] for entry in task.config.filter_list or [{"name": "none"}]]
    means = [name for name, function in task.aggregation().items() if getattr(function, "__name__", "") in _MEANS]
    return [f"{name},{each}" for name in means if task.higher_is_better().get(name) for each in filters]


class _Watch:
    """Reports progress, and notices logits that are not finite: lm-eval would score them as any others."""

    def __init__(self, model: Any, tasks: Iterable[Any]) -> None:
        self.finite, self._answered, self._tasks = True, 0, tasks
        model.get_output_embeddings().register_forward_hook(self._seen)

    def _seen(self, module: Any, inputs: Any, logits: Any) -> None:
        self.finite = self.finite and bool(logits[:, -1].amax(dim=-1).isfinite().all())

    def add_partial(self, *_: object) -> None:
        """What lm-eval calls on a model's cache hook after each request."""
        self._answered += 1
        progress.report(self._answered, sum(len(task.instances) for task in self._tasks))


def run(job: BenchmarkJob) -> BenchmarkRows:
    engine = Engine(job.model, job.adapter.path if job.adapter else None)
    with _as_lm_eval_runs(job.spec):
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
        model.set_cache_hook(watch := _Watch(engine.model, tasks.values()))
        results = simple_evaluate(
            model, tasks=list(tasks.values()), task_manager=manager, bootstrap_iters=0, **job.options
        )
        rows = [row for name, task in tasks.items() for row in _rows(name, task, results["samples"][name])]
    return BenchmarkRows(rows=rows, finite=watch.finite)


def _rows(name: str, task: Any, samples: list[dict[str, Any]]) -> Iterator[BenchmarkRow]:
    """lm-eval logs a document once for each filter."""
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
        if choices and isinstance(asked, int):  # The choices are prompts, and this is the right one.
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
