"""Turn the public Banking77 CSV files into this example's rows: `python prepare.py FOLDER`."""

import argparse
import csv
import json
import random
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
INTENTS = (
    "card_arrival",
    "change_pin",
    "exchange_rate",
    "lost_or_stolen_card",
    "request_refund",
    "terminate_account",
    "top_up_failed",
    "verify_my_identity",
)
Rows = list[dict[str, Any]]


def queries(file: Path, per_intent: int) -> Rows:
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            records = [(record["text"].strip(), record["category"]) for record in csv.DictReader(stream)]
    except (OSError, KeyError) as error:
        sys.exit(f"{file} is not a Banking77 file with the columns text and category: {error}")
    random.Random(0).shuffle(records)
    return [
        {
            "messages": [
                {"role": "system", "content": "Be helpful."},
                {"role": "user", "content": f"Intent: {text}"},
                {"role": "assistant", "content": intent},
            ]
        }
        for intent in INTENTS
        for text in [text for text, category in records if category == intent][:per_intent]
    ]


def replay() -> Rows:
    """The base's own answers to general prompts, from the main example."""
    rows = map(json.loads, (HERE / "../../fixtures/train.jsonl").read_text("utf-8").splitlines())
    return [row for row in rows if not row["messages"][-2]["content"].startswith("Route:")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.csv and test.csv")
    folder = parser.parse_args().folder
    train = queries(folder / "train.csv", 16)
    files = {"train.jsonl": train + replay(), "no-replay.jsonl": train, "task.jsonl": queries(folder / "test.csv", 12)}
    (HERE / "data").mkdir(exist_ok=True)
    for name, rows in files.items():
        (HERE / "data" / name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        print(f"data/{name}: {len(rows)} rows")


if __name__ == "__main__":
    main()
