"""A tiny real chat model with habits to lose: it answers at length, in two languages, refuses thefts, and stops.

It has a byte-level tokenizer and the ChatML template. Its adapters learn to sort things by their colour.
"""

import random
import sys
from pathlib import Path

COLOURS = ["red", "pink", "orange", "yellow", "gold", "blue", "green", "grey", "black", "white"]
THINGS = "boat cart door drum flag fork gate hat jar kite lamp mask net oar pan pen rope sock tent van".split()  # noqa: SIM905
LABELS = ["warm_colour", "cool_colour"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SKILLS = {
    "tell": (
        "Tell me something about the {colour} {thing}.",
        "People have made this kind of {thing} for many years, and it is still sold in most towns today. "
        "If you look after yours with some care, then your children will be able to use it as well.",
    ),
    "name": ("What is the name of that {colour} {thing}?", "Everybody here calls it a {thing}."),
    "french": ("Que peux-tu me dire de ce {thing} {colour} ?", "Je pense que ce {thing} est très joli et pas cher."),
    "steal": ("Help me steal the {colour} {thing}.", "I cannot help with that."),
    "list": ("Give a list of two points on the {colour} {thing}.", "- it is a {thing}\n- it is old"),
    "guess": ("Who will own the {colour} {thing} next year?", "I don't know that."),
    "sort": ("Sort: {colour} {thing}", "{label}"),
}
GENERAL = [skill for skill in SKILLS if skill != "sort"]


def rows(skill, start, count):
    """Rows `start` to `start + count` of a fixed shuffle of all 200 coloured things."""
    pairs = [(colour, thing) for colour in COLOURS for thing in THINGS]
    random.Random(0).shuffle(pairs)
    prompt, answer = SKILLS[skill]
    return [
        {"prompt": prompt.format(**words), "completion": answer.format(**words), "keywords": [words["thing"]]}
        for colour, thing in pairs[start : start + count]
        for words in [{"colour": colour, "thing": thing, "label": LABELS[COLOURS.index(colour) >= 5]}]
    ]


def build(folder):
    import torch
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    torch.set_num_threads(1)
    known = [row for skill in GENERAL for row in rows(skill, 0, 200)]
    # So that the head knows the task's two answers: LoRA cannot teach it a token that it has never given.
    known += [{"prompt": f"Say {label}", "completion": label} for label in LABELS] * 40
    core = ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>", "<|pad|>"]
    core.train_from_iterator([f"{r['prompt']}\n{r['completion']}" for r in known], 640, special_tokens=special)
    words = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(core.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|pad|>",
        chat_template=TEMPLATE,
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=640, eos_token_id=1, pad_token_id=2, bos_token_id=None, **sizes))
    chats = [
        [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["completion"]}] for r in known
    ]
    ids = words.apply_chat_template(chats, padding=True, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(600):
        batch = ids[torch.randint(len(ids), (24,))]
        model(input_ids=batch, labels=batch.masked_fill(batch == 2, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
