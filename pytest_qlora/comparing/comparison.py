"""The result of `qlora compare`, as data, as text and as a page."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_qlora.comparing.ranking import Entry, best_of, figures_of
from pytest_qlora.core.text import count, printable, signed, some_of, table_lines
from pytest_qlora.report import charts, html
from pytest_qlora.report.rows import records
from pytest_qlora.subjects.quality.checks.figures import rows_that_would_decide
from pytest_qlora.subjects.quality.checks.scorecard import error_lines, label
from pytest_qlora.subjects.quality.descriptions import what_it_measures

_EXTRA_COLUMNS = {"macro_f1": "macro-F1", "valid_json": "valid JSON", "unknown_labels": "unknown labels"}


class Comparison:
    """The scores of several adapters and baselines on one task.

    `entries` and `rows` are lists of flat dicts, which `pandas.DataFrame` accepts. `best` is the best entry's name.
    """

    def __init__(self, entries: list[Entry], task: str, notes: list[str]) -> None:
        self._entries, self._task, self._best = entries, task, best_of(entries)
        self.best = self._best.name
        self.entries = [figures_of(entry, self._best) for entry in entries]
        self.notes = [
            *notes,
            "The rows that chose an adapter overstate its score, so they should not also gate it. Use other rows.",
        ]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Each entry's answer to each row."""
        return [{"entry": entry.name} | row for entry in self._entries for row in records(entry.scores)]

    def as_json(self) -> dict[str, Any]:
        about = {"rows": self._best.card.rows, "scorer": self._best.scores.scorer, "notes": self.notes}
        return {"best": self.best, "too_close": self._too_close(), "entries": self.entries} | about

    def _too_close(self) -> list[str]:
        return [entry["name"] for entry in self.entries if entry["too_close"]]

    def _heading(self) -> str:
        return f"{count(self._best.card.rows, 'row')} of {self._task}: {what_it_measures(self._best.scores.scorer)}"

    def _conclusion(self) -> str:
        found = f"best: {self.best}, at {self._best.score.mean:.3f}"
        if not (close := [entry for entry in self._entries if entry.name in self._too_close()]):
            return f"{found}, and clearly ahead of each other entry"
        runner_up = best_of(close)
        more = rows_that_would_decide(self._best.gain_over(runner_up).rows_to_decide(0))
        which = f"for {runner_up.name}, " * (len(close) > 1)
        return f"{found}, but the rows are too few to tell it from {some_of((e.name for e in close), 5)}; {which}{more}"

    def _table(self) -> tuple[list[str], list[list[str]]]:
        extra = [key for key in _EXTRA_COLUMNS if any(entry[key] is not None for entry in self.entries)]
        lines = [
            [
                label(e["name"]),
                f"{e['score']:.3f} ({e['low']:.3f} to {e['high']:.3f})",
                "best"
                if e["name"] == self.best
                else signed(e["against_best"], e["against_best_low"], e["against_best_high"]),
                *(
                    "" if e[key] is None else f"{e[key]:.3f}" if isinstance(e[key], float) else f"{e[key]:,}"
                    for key in extra
                ),
            ]
            for e in self.entries
        ]
        return ["", "score (95% interval)", "against the best (paired)", *(_EXTRA_COLUMNS[key] for key in extra)], lines

    def lines(self) -> Iterator[str]:
        head, lines = self._table()
        yield from (self._heading(), "", *table_lines(lines, head))
        yield from ("", self._conclusion())
        yield from (
            f"  {line}" for line in error_lines(self._best.scores, self._best.card, "; --csv FILE writes every row")
        )
        yield from ("", *self.notes)
        if self._best.kind == "adapter":
            yield f"Next: qlora init gate --adapter {shlex.quote(str(self._best.folder))} --task OTHER_ROWS"

    def page(self) -> str:
        """Return a self-contained HTML page, with a plot of the scores against the training step."""
        runs: dict[Path, list[Entry]] = {}
        for entry in self._entries:
            if entry.folder and entry.step is not None:
                runs.setdefault(
                    entry.folder.parent if entry.folder.name.startswith("checkpoint-") else entry.folder, []
                ).append(entry)
        curves = {
            str(run): sorted((entry.step or 0, entry.score.mean, *entry.score.interval()) for entry in entries)
            for run, entries in runs.items()
        }
        levels = {entry.name: entry.score.mean for entry in self._entries if entry.step is None}
        return html.render(
            "comparison.html",
            rows=html.embedded_rows([self._best.scores], {self._best.scores.title}),
            steps=charts.step_chart(curves, levels),
            card=self._best.card,
            best=self.best,
            subject=self._heading(),
            finding=self._conclusion(),
            table=self._table(),
            notes=self.notes,
        )

    def _repr_html_(self) -> str:
        return html.notebook_table([self._heading(), self._conclusion(), *self.notes], *self._table())

    def __repr__(self) -> str:
        return printable("\n".join(self.lines()))
