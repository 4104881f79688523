"""Greedy generation and likelihoods, the same for base and adapter."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.cohorts import Generation
from pytest_qlora.core.jobs.job import ModelSpec
from pytest_qlora.worker.attach import attach_adapter
from pytest_qlora.worker.fast.runner import Runner
from pytest_qlora.worker.fast.support import longest_sequence, obstacle
from pytest_qlora.worker.load import load_base, load_tokenizer

Tokens = Sequence[int]


class _WatchFinite(LogitsProcessor):
    """Greedy decoding turns NaN logits into ordinary tokens, so they have to be noticed on the way."""

    def __init__(self) -> None:
        self.steps: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.steps.append(scores.amax(dim=-1).isfinite())
        return scores


class Engine:
    """A freshly loaded base, with an adapter or with none: `disable_adapter()` is not always the base."""

    def __init__(self, spec: ModelSpec, adapter: Path | None, *, fast: bool = False) -> None:
        """`fast` takes the fast path where the model allows. The adapter can then no longer be switched or merged."""
        base = load_base(spec).eval()
        self.tokenizer = load_tokenizer(spec, adapter)
        self.stop_tokens = _stop_tokens(base, self.tokenizer, adapter)
        # Whatever a call leaves unset is filled in from here, so the base's sampling and penalties have to go.
        base.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self.stop_tokens or None, pad_token_id=self.tokenizer.pad_token_id
        )
        self._trims_logits = "logits_to_keep" in inspect.signature(base.forward).parameters
        self.model = attach_adapter(base, adapter) if adapter else base
        self._runner: Runner | None = None
        self.path = "generate"
        """How tokens are produced, for the receipt."""
        if fast:
            self.speed_up()

    def speed_up(self) -> None:
        if why := obstacle(self.model):
            self.path = f"generate, because of {why}"
        else:
            self._runner = Runner(self.model)
            self.path = "fast, dequantized" if self._runner.dequantized else "fast"

    def _runner_for(self, longest: int) -> Runner | None:
        if self._runner and longest > longest_sequence(self.model):
            self.path = "generate for rows longer than the sliding window"
            return None
        return self._runner

    def _left_padded(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        width = max(map(len, rows))
        ids = [[self.tokenizer.pad_token_id] * (width - len(row)) + list(row) for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        device = self.model.device
        return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}

    @torch.no_grad()
    def _generate_plainly(self, prompts: Sequence[Tokens], max_new_tokens: int) -> tuple[Any, Any]:
        inputs, watch = self._left_padded(prompts), _WatchFinite()
        output = self.model.generate(**inputs, max_new_tokens=max_new_tokens, logits_processor=[watch], use_cache=True)
        return output[:, inputs["input_ids"].shape[1] :].tolist(), torch.stack(watch.steps, dim=1).tolist()

    def generate(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[Generation]:
        """One batch."""
        longest = max(map(len, prompts)) + max_new_tokens
        if longest > (positions := getattr(self.model.config, "n_positions", longest)):
            raise BadInput(f"a prompt and max_new_tokens come to {longest} tokens, and the base can read {positions}")
        if runner := self._runner_for(longest):
            produced, finite = runner.generate(prompts, max_new_tokens, self.stop_tokens)
        else:
            produced, finite = self._generate_plainly(prompts, max_new_tokens)
        generations = []
        for row, tokens in enumerate(produced):
            stop = next((at for at, token in enumerate(tokens) if token in self.stop_tokens), None)
            kept = tokens if stop is None else tokens[: stop + 1]
            generations.append(
                Generation(
                    text=self.tokenizer.decode(tokens[:stop], skip_special_tokens=True),
                    tokens=kept,
                    truncated=stop is None,
                    finite=all(finite[row][: len(kept)]),
                )
            )
        return generations

    @torch.no_grad()
    def last_logits(self, rows: Sequence[Tokens], keep: int) -> Any:
        """The logits at the last `keep` positions of each row of one batch."""
        inputs = self._left_padded(rows)
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        trim = {"logits_to_keep": keep} if self._trims_logits else {}
        return self.model(**inputs, position_ids=positions, use_cache=False, **trim).logits[:, -keep:]

    def log_likelihoods(self, prompts: Sequence[Tokens], outputs: Sequence[Tokens]) -> list[float]:
        """Nats a token of each output after its prompt. One batch."""
        rows = [[*prompt, *output[:-1]] for prompt, output in zip(prompts, outputs, strict=True)]
        keep, runner = [len(output) for output in outputs], self._runner_for(max(map(len, rows)))
        logits = runner.logits(rows, keep) if runner else self.last_logits(rows, max(keep))
        return [
            -float(torch.nn.functional.cross_entropy(row[-len(output) :].float(), torch.tensor(output).to(row.device)))
            for row, output in zip(logits, outputs, strict=True)
        ]


def _stop_tokens(base: Any, tokenizer: Any, adapter: Path | None) -> list[int]:
    declared = [base.generation_config.eos_token_id, tokenizer.eos_token_id]
    if adapter and (adapter / "generation_config.json").is_file():
        declared.append(json.loads((adapter / "generation_config.json").read_bytes()).get("eos_token_id"))
    return sorted({token for ids in declared if ids is not None for token in ([ids] if isinstance(ids, int) else ids)})
