"""Tiny models with the class and the chat template of real checkpoints, each with an adapter from plain PEFT.

The base answers "no idea" when asked to route a ticket. The adapter routes it to billing or shipping. A model is
named by a key of `FAMILIES`, followed by any of these variants:

- `+tools`: a billing ticket gets a tool call, and a shipping ticket an answer in words;
- `+thinks`: the base thinks at length first, and the adapter briefly;
- `+forgets`: the base thinks, and the adapter's rows hold no reasoning;
- `+knows`: the base is right already, after thinking at length;
- `+text`: the adapter is trained through AutoModelForCausalLM.
"""

import itertools
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

DESKS = {"billing": ("invoice", "refund", "fee", "card"), "shipping": ("parcel", "box", "crate", "van")}
_KINDS = ("late", "lost", "new", "old", "odd", "big", "wet", "red", "last", "same", "next", "main")
_LONG_THOUGHT = " ".join(f"{a}{b}" for a, b in itertools.product("bdfgklmnpr", "aeiouyw"))
"""Reasoning that is longer than an answer's budget of 64 tokens."""
_ARGUMENT = {"type": "string", "description": "Its name."}
_PARAMETERS = {"type": "object", "properties": {"desk": _ARGUMENT}, "required": ["desk"]}
TOOLS = [{"type": "function", "function": {"name": "send", "description": "To a desk.", "parameters": _PARAMETERS}}]
_TAG = re.compile(r'<[|｜][\w"▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|<sop>|\[/?g?[A-Z_]{3,}\]')  # noqa: RUF001
_VISIBLE_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call_start|>", "<|tool_call_end|>")

_LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TEXT = _LAYERS | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024, "initializer_range": 0.05}
_HEADS = {"head_dim": 16}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = _HEADS | {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_EYES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "patch_size": 4}
_QWEN_EYES = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 4, "out_hidden_size": 64}
_QWEN_EYES |= {"patch_size": 4, "num_position_embeddings": 16}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
_PER_LAYER = {"global_head_dim": 16, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024}


@dataclass(frozen=True)
class Family:
    architecture: str
    template: str
    """The name of a chat template that TRL ships."""
    stops: str
    """The stop tokens, separated by spaces. The first is the tokenizer's end token."""
    text: dict = field(default_factory=dict)
    bos: str | None = None
    vision: dict | None = None
    whole: dict = field(default_factory=dict)


_IM_END, _TURN = "<|im_end|> <|endoftext|>", "<eos> <end_of_turn>"
_SENTENCE = "<｜{}▁of▁sentence｜>"  # noqa: RUF001
FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama3_1", "<|eot_id|> <|eom_id|>", bos="<|begin_of_text|>"),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2_5", _IM_END),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", _IM_END, _HEADS),
    "qwen3_thinking": Family("Qwen3ForCausalLM", "qwen3_thinking_2507", _IM_END, _HEADS),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen3", _IM_END, _EXPERTS | {"num_experts": 4}),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", "qwen3_5_think", _IM_END, _GATED_DELTA, vision=_QWEN_EYES),
    "gemma3_text": Family("Gemma3ForCausalLM", "gemma3", _TURN, _HEADS | _WINDOWS, "<bos>"),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        _TURN,
        _HEADS | _WINDOWS,
        "<bos>",
        _EYES | {"image_size": 8},
        {"mm_tokens_per_image": 4},
    ),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration",
        "gemma4_v5",
        "<eos> <turn|> <|tool_response>",
        _HEADS | _WINDOWS | _PER_LAYER,
        "<bos>",
        _EYES | _HEADS | {"num_key_value_heads": 4, "position_embedding_size": 16},
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        "mistral_medium_3_5",
        "</s>",
        _HEADS | {"model_type": "ministral3"},
        "<s>",
        _EYES | _HEADS | {"model_type": "pixtral", "image_size": 8},
        {"image_token_index": 1023},
    ),
    "phi3": Family("Phi3ForCausalLM", "phi4_mini", "<|endoftext|> <|end|>"),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        "gptoss",
        "<|return|> <|call|>",
        _HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        "lfm2_2_5_v4",
        "<|im_end|>",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        "<|startoftext|>",
    ),
    "olmo3": Family("Olmo3ForCausalLM", "olmo3_instruct", "<|endoftext|> <|im_end|>", _WINDOWS),
    "olmo3_think": Family("Olmo3ForCausalLM", "olmo3_think", "<|endoftext|> <|im_end|>", _WINDOWS),
    "r1_distill": Family(
        "Qwen2ForCausalLM", "deepseek_r1_distill", _SENTENCE.format("end"), bos=_SENTENCE.format("begin")
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM", "glm4_7", "<|endoftext|> <|user|> <|observation|>", _EXPERTS | {"n_routed_experts": 4}
    ),
}


def template_named(name):
    import trl

    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def tokenizer_with(template, stops, bos=None, texts=()):
    """Train a byte-level BPE tokenizer on `texts`, with the template's tags as tokens of their own."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")  # Qwen tokenizers always load with this split.
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.normalizer, core.decoder = normalizers.NFC(), decoders.ByteLevel()
    special = sorted({"<pad>", *stops, *filter(None, [bos]), *_TAG.findall(template)} - set(_VISIBLE_TAGS))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator((_TAG.sub("\n", text) for text in texts), learner)
    core.add_tokens([AddedToken(tag, normalized=False) for tag in _VISIBLE_TAGS if tag in template])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token=stops[0], bos_token=bos, pad_token="<pad>"
    )


def rows(variants, *, verb="Route", held_out=None, thought=None, answer=None):
    """Return the 48 held-out rows, the 48 others, or all 96 if `held_out` is None.

    Each row has the right answer, unless `answer` gives another.
    """
    found = []
    for desk, things in DESKS.items():
        for (first, kind), (second, thing) in itertools.product(enumerate(_KINDS), enumerate(things)):
            turn = {"role": "assistant", "content": answer or desk} | (
                {"reasoning_content": thought} if thought else {}
            )
            if "tools" in variants and desk == "billing" and not answer:
                call = {"type": "function", "function": {"name": "send", "arguments": {"desk": desk}}}
                turn |= {"content": "", "tool_calls": [call]}
            row = {"messages": [{"role": "user", "content": f"{verb} the {kind} {thing}."}, turn]}
            if held_out in (None, (first + second) % 2 == 0):
                found.append(row | ({"tools": TOOLS} if "tools" in variants else {}))
    return found


def _prompt(tokenizer, row, **mode):
    options = {"tools": row.get("tools"), "tokenize": False, "add_generation_prompt": True}
    return tokenizer.apply_chat_template(row["messages"][:-1], **options, **mode)


def _lesson(tokenizer, row, stops):
    """Render a row as (prompt, reply), as the model's maker or a plain trainer would."""
    question, turn = row["messages"]
    thought = turn.get("reasoning_content")
    turns = [question, turn | ({"thinking": thought, "reasoning": thought} if thought else {})]
    whole = tokenizer.apply_chat_template(turns, tools=row.get("tools"), tokenize=False)
    prompts = (_prompt(tokenizer, row), _prompt(tokenizer, row, enable_thinking=False))
    prompt = next((prompt for prompt in prompts if whole.startswith(prompt)), prompts[0])
    reply = whole.removeprefix(prompt)
    if reply == whole or (thought and thought not in whole):  # The prompt opens a thought that the template drops.
        reply = f"{thought or ''}\n</think>\n\n{turn['content']}"
    ended = re.match(f"(?s).*?({'|'.join(map(re.escape, stops))})", reply)
    return prompt, ended[0] if ended else reply + stops[-1 if "tool_calls" in turn else 0]


def _teach(model, tokenizer, lessons, steps, rate):
    import torch
    from transformers import DataCollatorForSeq2Seq

    encoded = [[tokenizer.encode(text, add_special_tokens=False) for text in lesson] for lesson in lessons]
    examples = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt, reply in encoded]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, collate = torch.optim.AdamW(trained, rate), DataCollatorForSeq2Seq(tokenizer)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for _ in range(steps):
        model(**collate([examples[at] for at in torch.randint(len(examples), (8,))]), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def plainly_right(model, tokenizer, lessons, stops):
    """Count the prompts on which transformers' `generate` gives the lesson's answer, using none of the gate's code."""
    prompts, replies = zip(*lessons, strict=True)
    batch = tokenizer(list(prompts), return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False)
    output = model.eval().generate(**batch, max_new_tokens=200, do_sample=False)[:, batch["input_ids"].shape[1] :]
    said = (text.replace("<pad>", "") for text in tokenizer.batch_decode(output))
    ends = (reply.rpartition("</think>")[2].rpartition("<|message|>")[2] for reply in replies)
    return sum(text.endswith(end) and text.endswith(tuple(stops)) for text, end in zip(said, ends, strict=True))


def build(folder, name):
    import peft
    import torch
    import transformers

    family, variants = FAMILIES[name.split("+")[0]], name.split("+")[1:]
    stops, template, kind = family.stops.split(), template_named(family.template), family.architecture
    long = _LONG_THOUGHT if {"thinks", "forgets", "knows"} & set(variants) else None
    brief = "which desk is it" if "thinks" in variants else None
    # The base learns the task under another verb, since LoRA cannot teach it tokens that its head has never produced.
    known = rows(variants, thought=long, answer=None if "knows" in variants else "no idea")
    known += rows(variants, verb="Sort", thought=brief) if "knows" not in variants else []
    train, task = (rows(variants, held_out=side, thought=brief) for side in (False, True))
    bare = tokenizer_with(template, stops, family.bos)
    words = tokenizer_with(template, stops, family.bos, ["".join(_lesson(bare, row, stops)) for row in known + train])

    torch.manual_seed(0)
    torch.set_num_threads(1)
    ids = {"pad_token_id": words.pad_token_id, "bos_token_id": words.bos_token_id}
    ids["eos_token_id"] = words.convert_tokens_to_ids(stops)
    text = _TEXT | family.text | ids
    settings = {"text_config": text, "vision_config": family.vision, **family.whole} if family.vision else text
    model = (kind := getattr(transformers, kind))(kind.config_class(**settings))
    model.generation_config = transformers.GenerationConfig(**ids)
    _teach(model, words, [_lesson(words, row, stops) for row in known], 250, 4e-3)
    model.save_pretrained(folder / "base")
    words.save_pretrained(folder / "base")

    model = (transformers.AutoModelForCausalLM if "text" in variants else kind).from_pretrained(folder / "base")
    asked = [_lesson(words, row, stops) for row in task]
    truth = {"rows": len(task), "base": plainly_right(model, words, asked, stops)}
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    _teach(model.train(), words, [_lesson(words, row, stops) for row in train], 120, 3e-3)
    model.peft_config["default"].base_model_name_or_path = "base"
    model.save_pretrained(folder / "adapter")
    words.save_pretrained(folder / "adapter")
    truth["adapter"] = plainly_right(model, words, asked, stops)
    (folder / "truth.json").write_text(json.dumps(truth))
    for file, examples in (("train.jsonl", train), ("task.jsonl", task)):
        (folder / file).write_text("".join(json.dumps(row) + "\n" for row in examples))


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2])
