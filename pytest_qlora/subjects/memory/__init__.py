"""Measuring real memory: the ledger of a training step, the loaded base, the shapes of batches, and paging."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "memory": Fixture(tables=("lora",)),
    "shapes": Fixture(tables=("lora", "data")),
    "paging": Fixture(tables=("lora",)),
}
CONTRACTS = {
    "memory-ledger": Contract(fixtures=("memory",), seconds=40, control_seconds=15),
    # This contract is about the memory of training, so it must not reject an adapter that was trained elsewhere.
    "quantized-base": Contract(fixtures=("quantized_base",), seconds=3, control_seconds=6, also_needs=("lora",)),
    "activation-shapes": Contract(fixtures=("shapes",), seconds=30, control_seconds=10),
    "paging": Contract(fixtures=("paging",)),
}
