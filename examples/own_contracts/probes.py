"""A probe takes the model, its tokenizer and the contract's arguments, and returns JSON data."""

import torch


@torch.no_grad()
def logit_shift(model, tokenizer, prompt):
    tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    tuned = model(tokens).logits
    with model.disable_adapter():
        return (tuned - model(tokens).logits).abs().max().item()
