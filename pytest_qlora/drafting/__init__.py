"""From an adapter and a file of rows to the tables of a recipe, for `qlora init`, `qlora compare` and baselines."""
