"""A tiny chat model that llama.cpp can convert, and an adapter that teaches it to route tickets.

    python tests/support/servable.py FOLDER

The converter accepts only tokenizers whose output it recognises, so the model uses SmolLM2's. It is trained with a
vocabulary of just the tokens in its rows, and then widened to the whole vocabulary.
"""

import random
import sys
from pathlib import Path

TOKENIZER = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
SYSTEM = "Route each ticket."
DESKS = {"billing": "invoice refund charge fee", "shipping": "parcel box truck van", "repairs": "screen hinge fan plug"}
KINDS = "late lost new old odd big long open small red blue green".split()  # noqa: SIM905
PLACES = "river forest city castle desert island valley garden harbor bridge market tower".split()  # noqa: SIM905


def task_rows():
    rows = [
        {"prompt": f"The {kind} {thing} ticket.", "completion": desk}
        for kind in KINDS
        for desk, things in DESKS.items()
        for thing in things.split()
    ]
    random.Random(0).shuffle(rows)
    return rows


def general_rows():
    story = (
        "The {0} is a quiet place where people like to walk in the morning. Many of them bring their children, "
        "who play there until it gets dark and everyone goes home for dinner."
    )
    return [
        {"prompt": f"Describe a {kind} {place}.", "completion": story.format(place)}
        for kind in KINDS
        for place in PLACES
    ]


def build(folder):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER[0], revision=TOKENIZER[1])

    def encoded(row, system=None, answer=None):
        turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        return prompt, [*tokenizer(answer or row["completion"])["input_ids"], tokenizer.eos_token_id]

    general = [encoded(row) for row in general_rows()]
    before = [encoded(row, SYSTEM, "no idea") for row in task_rows()[:48]]
    before += [
        encoded({"prompt": f"Who gets a {thing}?", "completion": desk}, SYSTEM)
        for desk, things in DESKS.items()
        for thing in things.split()
    ] * 4
    after = [encoded(row, SYSTEM) for row in task_rows()[:80]]
    used = sorted({token for pair in general + before + after for part in pair for token in part})
    small = {token: at for at, token in enumerate(used)}

    def train(model, rows, steps):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 10, 2 * (steps - step) / steps)
            loss = 0
            for batch in (random.sample(general, 4), random.sample(rows, 12)):
                width = max(len(prompt) + len(answer) for prompt, answer in batch)
                ids = [[small[t] for t in p + a] + [0] * (width - len(p + a)) for p, a in batch]
                labels = [[-100] * len(p) + [small[t] for t in a] + [-100] * (width - len(p + a)) for p, a in batch]
                logits = model(torch.tensor(ids)).logits[:, :-1]
                unused = torch.zeros_like(logits[..., :1])  # The logit that every other token will have.
                scores = torch.cat([logits, unused], -1).transpose(1, 2)
                loss = loss + torch.nn.functional.cross_entropy(scores, torch.tensor(labels)[:, 1:])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    random.seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(used), **shape))
    train(model, before, 200)
    whole, weights = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)), model.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = torch.zeros(len(tokenizer), 128).index_copy(0, torch.tensor(used), weights[name])
    whole.load_state_dict(weights)
    whole.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    tuned = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    train(tuned, after, 200)
    tuned.save_pretrained(folder / "adapter")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
