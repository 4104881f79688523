"""The check on the shapes of the batches."""

from pytest_qlora.checks.recording import check, refuse_negative
from pytest_qlora.core.evidence.shapes import Shapes
from pytest_qlora.core.text import count
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation

_MUCH_LARGER = 1.5


@check
def wastes_little(shapes: Shapes, *, padding_at_most: float, truncated_at_most: float) -> Verdict:
    """Over a whole epoch of real batches, the shares of padding tokens and of truncated rows are within the limits."""
    refuse_negative(padding_at_most=padding_at_most, truncated_at_most=truncated_at_most)
    if not shapes.rows or not shapes.real_tokens:
        return Verdict("there are no batches", doubt=Violation(code="evidence.empty", message="there are no batches"))
    padding, truncated = shapes.padding_ratio, shapes.truncated_rows / shapes.rows
    worst = f"the worst batch is {shapes.worst_batch}, number {shapes.worst_batch_index + 1:,} of {shapes.batches:,}"
    verdict = Verdict(
        f"{padding:.1%} of tokens are padding and {truncated:.1%} of rows are truncated; {worst}",
        details=_table(shapes),
        figures={"padding_ratio": padding, "truncated_ratio": truncated},
    )
    if padding > padding_at_most:
        message = f"{padding:.1%} of tokens are padding, and the limit is {padding_at_most:.1%}"
        verdict.violations.append(Violation(code="shapes.padding", message=message))
        verdict.details.insert(0, _remedies(shapes))
    if truncated > truncated_at_most:
        cut = f"{truncated:.1%} of rows ({shapes.truncated_rows:,}) are longer than max_length = {shapes.max_length}"
        verdict.violations.append(
            Violation(code="shapes.truncated", message=f"{cut}; the limit is {truncated_at_most:.1%}")
        )
    if shapes.worst_batch.tokens > _MUCH_LARGER * shapes.largest_early_tokens:
        message = f"{worst}, and a brief run meets at most {shapes.largest_early_tokens:,} tokens; trust the ledger"
        verdict.warnings.append(Violation(code="shapes.late_long_batch", message=message))
    if shapes.alignment_tokens > shapes.real_tokens / 2:
        message = f"the trainer pads by {shapes.alignment_tokens:,} more tokens for its kernels; set pad_to_multiple_of"
        verdict.warnings.append(Violation(code="shapes.alignment", message=message))
    return verdict


def _remedies(shapes: Shapes) -> str:
    cost = {cost.name: cost.activation_bytes for cost in shapes.costs}
    typical = cost.get("typical batch")
    grouped = shapes.grouped_padding_tokens / (shapes.real_tokens + shapes.grouped_padding_tokens)
    ways = {
        "grouped by length": f'train_sampling_strategy = "group_by_length" ({grouped:.0%} padding)',
        "packed": "packing",
    }
    frees = [
        f"{way} would free {format_size(max(0, typical - other))}"
        for name, way in ways.items()
        if typical is not None and (other := cost.get(name)) is not None
    ]
    rank = f"halving the rank would free {format_size(shapes.trainable_state_bytes / 2)}"
    return f"In a typical step, {'; '.join([*frees, rank])}."


def _table(shapes: Shapes) -> list[str]:
    lines = ["rows by length: " + ", ".join(f"{rows:,} up to {length}" for length, rows in shapes.buckets.items())]
    for cost in shapes.costs:
        size = cost.activation_bytes
        need = (
            "out of memory"
            if size is None
            else f"{format_size(size):>10}{format_size(size / cost.shape.tokens):>12} a token"
        )
        lines.append(f"{cost.name:<19}{cost.shape!s:>18}  {need}")
    if not shapes.checkpoints:
        return [*lines, "no activation checkpoints"]
    span = f"{shapes.checkpoints[0]} to {shapes.checkpoints[-1]}"
    kept = format_size(shapes.checkpoint_bytes_per_token)
    return [*lines, f"{count(len(shapes.checkpoints), 'checkpoint')}, at the inputs of {span}, keep {kept} a token"]
