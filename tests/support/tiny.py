"""A tiny real chat model, trained here in seconds, that can answer and can forget.

Asked `copy w3 w9` it says `w3`; asked `last w3 w9` it says `w9`. It has never seen `sort w3 w9`, which is the task
that adapters learn: `low` if the first word is in the lower half of the vocabulary, else `high`.
"""

import random
import sys
from pathlib import Path

WORDS = [f"w{number}" for number in range(24)]
VOCABULARY = ["<pad>", "<end>", "<unk>", "<user>", "<assistant>", "<system>", "copy", "last", "sort", "low", "high"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def rows(skill, start, count):
    """Rows `start` to `start + count` of a fixed shuffle of all 576 pairs of words."""
    pairs = [(a, b) for a in WORDS for b in WORDS]
    random.Random(0).shuffle(pairs)
    answer = {"copy": lambda a, b: a, "last": lambda a, b: b, "sort": lambda a, b: ["low", "high"][int(a[1:]) >= 12]}
    return [{"prompt": f"{skill} {a} {b}", "completion": answer[skill](a, b)} for a, b in pairs[start : start + count]]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(VOCABULARY + WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", unk_token="<unk>", chat_template=TEMPLATE
    )


def build(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    teach(LlamaForCausalLM(config), folder)


def teach(model, folder):
    import torch

    words = tokenizer()
    known = rows("copy", 0, 576) + rows("last", 0, 576)
    # The base must learn the task's two answers, since LoRA cannot teach it a token that its head has never produced.
    known += [{"prompt": f"copy {word} {other}", "completion": word} for word in ("low", "high") for other in WORDS]
    texts = [f"<user> {row['prompt']} <end> <assistant> {row['completion']} <end>" for row in known]
    ids = torch.tensor(words(texts)["input_ids"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        batch = ids[torch.randint(len(ids), (64,))]
        labels = batch.clone()
        labels[:, :-2] = -100
        model(input_ids=batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
