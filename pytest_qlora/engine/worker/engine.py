"""Greedy generation and likelihoods, computed in the same way for the base and for an adapter."""

import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig, LogitsProcessor

from pytest_qlora.core.errors import BadInput
from pytest_qlora.engine.evidence import Generation
from pytest_qlora.engine.worker.fast.runner import ATTENTION_KERNELS, Runner, SteerLogits
from pytest_qlora.engine.worker.fast.shortcuts import Shortcuts, bypass_the_adapter, can_be_bypassed
from pytest_qlora.engine.worker.fast.support import longest_sequence, obstacle_in_the_adapter, obstacle_in_the_base
from pytest_qlora.engine.worker.finished_rows import dropping_finished_rows
from pytest_qlora.engine.worker.markup import Markup
from pytest_qlora.lab.environment import host_memory
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.attach import attach_adapter, leaves_the_base_alone
from pytest_qlora.lab.worker.load import load_base, load_tokenizer, positions_of, stop_tokens_of

Tokens = Sequence[int]
Extension = tuple[list[int], bool]
"""A row's new tokens, including the stop token if it came, and whether they all came from finite logits."""

_HOST_SHARE = 0.2
"""The share of the host's memory for one batch. Free memory is ignored, so that a rerun forms the same batches."""
_CAUTIOUS_ROWS = 16
"""The batch size on a CPU if a row's memory cannot be estimated."""
_PADDED_ROWS = 32
"""The largest batch for plain `generate` on a CPU, where padding costs as much as real tokens.

Rows are sorted by length, so a smaller batch needs less padding.
"""


class _WatchFinite(LogitsProcessor):
    """Records whether each step's logits are finite. Greedy decoding would turn NaN logits into ordinary tokens."""

    def __init__(self) -> None:
        self.steps: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.steps.append(scores.amax(dim=-1).isfinite())
        return scores


class _SteeringProcessor(LogitsProcessor):
    def __init__(self, steer: SteerLogits) -> None:
        self.steer = steer

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.steer(range(len(scores)), scores := scores.contiguous())
        return scores


class _Vocabulary:
    """The tokenizer and the stop tokens of the base, or of an adapter."""

    def __init__(self, spec: ModelSpec, adapter: Path | None) -> None:
        self.tokenizer = load_tokenizer(spec, adapter)
        self.stop_tokens = stop_tokens_of(spec, adapter, self.tokenizer)

    @functools.cached_property
    def markup(self) -> Markup:
        return Markup(self.tokenizer, self.stop_tokens)


class Engine:
    """A loaded base, with or without an adapter.

    It does not use PEFT's `disable_adapter()`, which does not give the base under PiSSA, LoftQ or trained biases.
    """

    def __init__(self, spec: ModelSpec, adapter: Path | None, *, fast: bool = False) -> None:
        """Without `fast`, the engine uses plain transformers and PEFT."""
        self._spec, self._base = spec, load_base(spec).eval()
        self._trims_logits = "logits_to_keep" in inspect.signature(self._base.forward).parameters
        self.positions: float = positions_of(self._base.config)
        self.came_with_an_adapter = any(isinstance(module, BaseTunerLayer) for module in self._base.modules())
        self._as_loaded, self._own_weights = _structure(self._base), _weights(self._base.named_parameters())
        self._shortcuts = Shortcuts(self._base) if fast and not spec.plain_generate else None
        self._obstacle = obstacle_in_the_base(self._base) if self._shortcuts else None
        self._own_generation = getattr(self._base, "generation_config", None)
        self._tuned: Any = None
        self._base_is_intact = True
        self._vocabularies: dict[bool, _Vocabulary] = {}
        """The adapter's vocabulary under True, and the base's under False."""
        self._attach(adapter)

    def _attach(self, adapter: Path | None) -> None:
        if adapter:
            self._vocabularies[True] = _Vocabulary(self._spec, adapter)
            if self._shortcuts:
                self._shortcuts.remove()  # PEFT copies some layers, and must not copy their replaced `forward`.
            self._tuned, self._base_is_intact = attach_adapter(self._base, adapter), leaves_the_base_alone(adapter)
            if self._shortcuts and not self._base_is_intact:
                self._shortcuts = None  # The weight copies are stale, and their memory is needed for the new ones.
                self._shortcuts = Shortcuts(self._base)
            if self._shortcuts:
                self._shortcuts.adapt()
        self._use(adapted=adapter is not None)

    def _use(self, *, adapted: bool) -> None:
        """Act as the adapted model or as the base from now on, and choose between the fast path and `generate`."""
        if adapted not in self._vocabularies:
            self._vocabularies[adapted] = _Vocabulary(self._spec, None)
        self._adapted, self.model = adapted, self._tuned if adapted else self._base
        self.tokenizer = self._vocabularies[adapted].tokenizer
        self.stop_tokens = self._vocabularies[adapted].stop_tokens
        # `generate` takes its defaults from this config, so the base's sampling and penalties must be replaced.
        self._base.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self.stop_tokens or None, pad_token_id=self.tokenizer.pad_token_id
        )
        self._runner: Runner | None = None
        self._path = "plain generate, as the recipe asks" if self._spec.plain_generate else "generate"
        if self._shortcuts is None:
            return
        self._shortcuts.install(adapted=adapted or self._tuned is None)
        if why := self._obstacle or (adapted and obstacle_in_the_adapter(self.model)):
            self._path = f"generate, because of {why}"
        else:
            self._runner = Runner(self._base)
            self._path = "fast, dequantized" if self._shortcuts.dequantized else "fast"

    @property
    def markup(self) -> Markup:
        return self._vocabularies[self._adapted].markup

    def suspend_adapter(self) -> bool:
        """Act as the base, but keep the adapter for `resume_adapter`. Return False if it would have to be detached."""
        layers = [module for module in self._base.modules() if isinstance(module, BaseTunerLayer)]
        others = (pair for pair in self._base.named_parameters() if ".lora_" not in pair[0])
        possible = self._shortcuts and self._base_is_intact and all(map(can_be_bypassed, layers))
        if not possible or _weights(others) != self._own_weights or self._tuned.active_peft_config.layer_replication:
            return False
        self._use(adapted=False)
        return True

    def resume_adapter(self) -> None:
        """Use the attached adapter again after `suspend_adapter`."""
        self._use(adapted=True)

    def switch(self, adapter: Path | None) -> bool:
        """Replace the adapter with another, or with none.

        Return False if the previous adapter changed the base. The engine cannot be used after that.
        """
        if not self._detach():
            return False
        self._attach(adapter)
        return True

    def _detach(self) -> bool:
        if not self._base_is_intact:
            return False
        if self._shortcuts:
            self._shortcuts.forget_the_adapter()
        if self._tuned is not None:
            self._tuned.unload()
        self._tuned = None
        return _structure(self._base) == self._as_loaded

    def release_base(self) -> Any | None:
        """Return the base as it was loaded, or None if an adapter has changed it. The engine cannot be used again."""
        self._base.generation_config = self._own_generation
        return self._base if self._detach() else None

    @contextmanager
    def without_fast_path(self) -> Iterator[None]:
        """Use plain transformers and PEFT within this block."""
        self._runner = None
        if self._shortcuts:
            self._shortcuts.remove()
        if self._tuned is not None and not self._adapted:
            bypass_the_adapter(self._base)
        try:
            yield
        finally:
            self._use(adapted=self._adapted)

    def require_positions(self, line: int, tokens: int) -> None:
        """Raise BadInput if the row is longer than the base's table of learnt positions, which would crash a GPU.

        Rotary positions have no table, so with them a row may exceed the context length.
        """
        if tokens > self.positions and any(
            0 <= module.num_embeddings - self.positions <= 2
            for module in self._base.modules()
            if isinstance(module, torch.nn.Embedding) and module is not self._base.get_input_embeddings()
        ):
            raise BadInput(f"the row on line {line} needs {tokens:,} positions, and the base has {self.positions:,}")

    def _runner_for(self, longest: int) -> Runner | None:
        if self._runner and longest > longest_sequence(self.model):
            return None
        return self._runner

    def path_for(self, longest: int) -> str:
        """Say, for the receipt, how rows of up to `longest` tokens are generated."""
        fell_back = self._runner and not self._runner_for(longest)
        return "generate for rows so long that their rotary positions change" if fell_back else self._path

    def rows_that_fit(self, longest: int) -> float:
        """Estimate how many rows of `longest` tokens fit into one batch on a CPU.

        A host that runs out of memory kills the process. A GPU needs no limit: it raises, and the batch is halved.
        """
        if self.model.device.type != "cpu":
            return math.inf
        config = self.model.config.get_text_config()
        try:
            heads = getattr(config, "num_attention_heads", 1)
            width = config.hidden_size * (getattr(config, "num_key_value_heads", 0) or heads) // heads
            plain = 0 if self._runner_for(longest) else config.vocab_size + 16 * config.hidden_size
            row_bytes = longest * (2 * config.num_hidden_layers * width + plain) * self.model.dtype.itemsize
        except (AttributeError, TypeError):  # The model's layers differ in size.
            return _CAUTIOUS_ROWS
        return min(max(1, int(_HOST_SHARE * host_memory() / row_bytes)), _PADDED_ROWS if plain else math.inf)

    def _left_padded(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        width = max(map(len, rows))
        ids = [[self.tokenizer.pad_token_id] * (width - len(row)) + list(row) for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        device = self.model.device
        return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}

    @torch.no_grad()
    def _generate_plainly(
        self, prompts: Sequence[Tokens], max_new_tokens: int, steer: SteerLogits | None
    ) -> tuple[Any, Any]:
        inputs, watch = self._left_padded(prompts), _WatchFinite()
        steps = [watch, _SteeringProcessor(steer)] if steer else [watch]
        drops = self._shortcuts and not (self._adapted and obstacle_in_the_adapter(self.model))
        dropping = dropping_finished_rows(self._base, self.stop_tokens) if drops else nullcontext()
        with sdpa_kernel(ATTENTION_KERNELS), dropping:
            output = self.model.generate(
                **inputs, max_new_tokens=max_new_tokens, logits_processor=steps, use_cache=True
            )
        return output[:, inputs["input_ids"].shape[1] :].tolist(), torch.stack(watch.steps, dim=1).tolist()

    def generate(
        self, prompts: Sequence[Tokens], max_new_tokens: int, steer: SteerLogits | None = None
    ) -> list[Generation]:
        """Generate a reply to each prompt of one batch, and continue none beyond `max_new_tokens`."""
        produced = zip(prompts, self.extend(prompts, max_new_tokens, steer), strict=True)
        return [self.markup.generation(None, prompt, tokens, finite=finite) for prompt, (tokens, finite) in produced]

    def extend(
        self, prompts: Sequence[Tokens], max_new_tokens: int, steer: SteerLogits | None = None
    ) -> list[Extension]:
        """Generate the next tokens for each prompt of one batch. For a control, `steer` changes each step's logits."""
        longest = max(map(len, prompts)) + max_new_tokens
        if longest > (positions := getattr(self.model.config, "n_positions", longest)):
            raise BadInput(
                f"a prompt and max_new_tokens come to {longest} tokens, but the base has {positions} positions"
            )
        if runner := self._runner_for(longest):
            produced, finite = runner.generate(prompts, max_new_tokens, self.stop_tokens, steer)
        else:
            produced, finite = self._generate_plainly(prompts, max_new_tokens, steer)
        ends = [next((at + 1 for at, token in enumerate(row) if token in self.stop_tokens), None) for row in produced]
        rows = zip(produced, finite, ends, strict=True)
        return [(tokens[:end], all(flags[:end])) for tokens, flags, end in rows]

    @torch.no_grad()
    def last_logits(self, rows: Sequence[Tokens], keep: int) -> Any:
        """Return the logits at the last `keep` positions of each row of one batch."""
        inputs = self._left_padded(rows)
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
        trim = {"logits_to_keep": keep} if self._trims_logits else {}
        with sdpa_kernel(ATTENTION_KERNELS):
            return self.model(**inputs, position_ids=positions, use_cache=False, **trim).logits[:, -keep:]

    def answer_logits(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> Iterator[Any]:
        """Yield, for each row of one batch, the logits that predict each token of its answer."""
        rows = [[*prompt, *answer[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
        keep, runner = [len(answer) for answer in answers], self._runner_for(max(map(len, rows)))
        logits = runner.logits(rows, keep) if runner else self.last_logits(rows, max(keep))
        return (row[-kept:].float() for row, kept in zip(logits, keep, strict=True))

    def log_likelihoods(self, prompts: Sequence[Tokens], answers: Sequence[Tokens]) -> list[float]:
        """Return each answer's log-likelihood after its prompt, in nats per token, for one batch."""
        return [
            -float(torch.nn.functional.cross_entropy(logits, torch.tensor(answer).to(logits.device)))
            for logits, answer in zip(self.answer_logits(prompts, answers), answers, strict=True)
        ]


def _weights(named: Iterable[tuple[str, Any]]) -> list[object]:
    """Return a value that changes when any of the parameters is replaced or written to."""
    return [(parameter.data_ptr(), parameter._version) for _, parameter in named]


def _structure(model: Any) -> list[object]:
    """Return a value that changes when a module or a parameter is added, replaced or written to."""
    return [*((name, id(module)) for name, module in model.named_modules()), *_weights(model.named_parameters())]
