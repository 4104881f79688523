"""QLoRA with TRL's DPOTrainer, for planning its memory: `qlora plan --trainer dpo`.

A plan gives the trainer preference pairs of the planned lengths, whatever data set is passed here.
"""

from trl import DPOConfig, DPOTrainer

from pytest_qlora.training import Setup


def build_trainer(setup: Setup) -> DPOTrainer:
    return DPOTrainer(
        model=setup.model,
        args=DPOConfig(**setup.training),
        processing_class=setup.tokenizer,
        peft_config=setup.lora,
        train_dataset=setup.train_dataset,
        eval_dataset=setup.eval_dataset,
    )
