"""QLoRA as most tutorials write it: `prepare_model_for_kbit_training` and transformers' Trainer.

It keeps unquantized weights in fp32 and holds the full logits, so it needs far more memory than `sft.py`.
Run it alone with `python training/classic.py [qlora.toml]`.
"""

from dataclasses import fields
from typing import Any

from peft import get_peft_model, prepare_model_for_kbit_training
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from pytest_qlora.training import Setup, main


def build_trainer(setup: Setup) -> Trainer:
    settings = dict(setup.training)
    max_length = settings.pop("max_length")
    multiple = settings.pop("pad_to_multiple_of", None)
    known = {field.name for field in fields(TrainingArguments)}
    if only_trl := [key for key, value in settings.items() if key not in known and value]:
        raise ValueError(f"training/classic.py cannot honour {', '.join(only_trl)}; use training/sft.py")
    if "gradient_checkpointing" not in settings:
        settings.setdefault("activation_checkpointing", True)  # SFTConfig's default, which the recipe follows
    args = TrainingArguments(**{key: value for key, value in settings.items() if key in known})

    model = setup.model
    if getattr(model, "is_quantized", False):
        # Trainer turns checkpointing on, with the recipe's own settings.
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)

    def cut(dataset: Any) -> Any:
        rows = dataset.map(lambda row: {column: tokens[:max_length] for column, tokens in row.items()})
        return rows.filter(lambda row: any(label != -100 for label in row["labels"]))

    return Trainer(
        model=get_peft_model(model, setup.lora),
        args=args,
        processing_class=setup.tokenizer,
        data_collator=DataCollatorForSeq2Seq(
            setup.tokenizer, pad_to_multiple_of=multiple if isinstance(multiple, int) else None
        ),
        train_dataset=cut(setup.train_dataset),
        eval_dataset=setup.eval_dataset and cut(setup.eval_dataset),
    )


if __name__ == "__main__":
    main(build_trainer)
