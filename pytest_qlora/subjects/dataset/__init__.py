"""Auditing the training rows, and the label masks that the trainer gives them."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "training_data": Fixture(tables=("data",)),
    "label_masks": Fixture(tables=("lora", "data")),
}
CONTRACTS = {
    "data": Contract(fixtures=("training_data",)),
    "label-masks": Contract(fixtures=("label_masks",), seconds=5, control_seconds=0),
}
