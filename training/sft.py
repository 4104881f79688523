"""QLoRA with TRL's SFTTrainer. Its fused loss never holds the full logits, so it needs the least memory.

Run it alone with `python training/sft.py [qlora.toml]`.
"""

from trl import SFTConfig, SFTTrainer

from pytest_qlora.training import Setup, main


def build_trainer(setup: Setup) -> SFTTrainer:
    return SFTTrainer(
        model=setup.model,
        args=SFTConfig(**setup.training),
        processing_class=setup.tokenizer,
        peft_config=setup.lora,
        train_dataset=setup.train_dataset,
        eval_dataset=setup.eval_dataset,
    )


if __name__ == "__main__":
    main(build_trainer)
