"""Compare the predictions of `qlora plan`, and of a rule of thumb, with training runs measured on a GPU.

    python benchmarks/plan_accuracy.py

Each row is one measured run. The rows are the project's own, plus those in ../shared/reference if that folder exists.
The exit status is 1 if a limit is missed.
"""

import copy
import statistics
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate
from transformers import AutoConfig

sys.path.insert(0, str(Path(__file__).parents[1]))

from pytest_qlora.core.units import GiB
from pytest_qlora.subjects.plan.evidence import fit_of
from pytest_qlora.subjects.plan.request import open_planner
from tests.subjects.plan import reference

LIMITS = {"allocated": (0.005, 0.02), "reserved": (0.015, 0.03)}
"""The largest acceptable median error and worst error, for each of PyTorch's two memory counters."""


def rule_of_thumb(row, parameters):
    """Estimate the peak as half a byte per parameter, plus batch x length x hidden size x layers x 20 bytes."""
    config = AutoConfig.for_model(**copy.deepcopy(row["config"])).get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    tokens = row["recipe"]["training"]["per_device_train_batch_size"] * max(row["lengths"])
    return parameters / 2 + tokens * hidden * layers * 20


def report(title, rows):
    """Print the errors on these rows. Return whether every prediction and limit was met."""
    print(f"\n{title}", flush=True)
    table, errors, sound = [], {"allocated": [], "reserved": [], "rule of thumb": []}, True
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            planner = open_planner(None, reference.write_recipe(Path(folder), row), None, reference.lengths_of(row), [])
            prediction, capacity = planner.predictions[0], planner.target.usable_bytes
        peak, survived = prediction.peak_on(capacity), row["measured"]["outcome"] == "fits"
        batch = row["recipe"]["training"]["per_device_train_batch_size"]
        shape = f"{batch} x {max(row['lengths'])}"
        liger, ddp = row["recipe"]["training"].get("use_liger_kernel", False), "processes" in row
        trainer = row["trainer"] + ", Liger" * liger + ", DDP" * ddp
        figures, capped = [None] * 4, None
        if survived:
            allocated = reference.measured_peak(row, "allocated")
            errors["allocated"].append(peak.allocated_bytes / allocated - 1)
            errors["reserved"].append(peak.reserved_bytes / reference.measured_peak(row, "reserved") - 1)
            errors["rule of thumb"].append(rule_of_thumb(row, prediction.parameters) / allocated - 1)
            figures = [allocated / GiB, *(found[-1] for found in errors.values())]
            sound &= prediction.trainable_parameters == row["measured"]["trainable"]
        if row["allocator_cap_bytes"]:
            verdict = fit_of(peak.used_bytes, capacity)
            sound &= (verdict != "oom") == survived
            capped = f"{row['measured']['outcome']}; predicted {verdict}"
        table.append((row["model"], reference.card_of(row), trainer, shape, *figures, capped))
    headers = ["model", "card", "trainer", "batch", "measured GiB", *errors, "with capped memory"]
    print(tabulate(table, headers, floatfmt=("", "", "", "", ".2f", "+.2%", "+.2%", "+.0%")))
    for kind, found in errors.items():
        median, worst = statistics.median(map(abs, found)), max(map(abs, found))
        met = kind not in LIMITS or (median <= LIMITS[kind][0] and worst <= LIMITS[kind][1])
        print(f"{kind}: median {median:.3%}, worst {worst:.2%} of {len(found)} rows" + "  MISSED" * (not met))
        sound &= met
    return sound


def outliers_are_rare(row):
    """Return False for an int8 run on random weights of the default spread.

    Such weights make most features outliers, which an int8 layer keeps in 16 bits.
    """
    return "weight_deviation" in row or not row["recipe"].get("quantization", {}).get("load_in_8bit")


if __name__ == "__main__":
    # Rows with `sdpa` imitate the attention kernels of older cards. The tests cover those, so they are skipped here.
    own = [row for card in ("h200", "h100") for row in reference.own_rows(card) if "sdpa" not in row]
    groups = {
        "Shared reference rows": reference.shared_rows(),
        "Own rows, measured after the predictor was written": [row for row in own if row["held_out"]],
        "Own rows, used in writing it": [row for row in own if not row["held_out"] and outliers_are_rare(row)],
    }
    sound = [report(title, rows) for title, rows in groups.items() if rows]
    report("Own int8 rows with many outliers, a known limit", [row for row in own if not outliers_are_rare(row)])
    sys.exit(not all(sound))
