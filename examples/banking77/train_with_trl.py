"""A plain TRL script that knows nothing of the plugin: `python train_with_trl.py ROWS.jsonl OUTPUT`."""

import sys

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

rows, output = sys.argv[1:]
gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if gpu else torch.float32
model = AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
    dtype=dtype,
    quantization_config=BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    ),
)
dataset = load_dataset("json", data_files=rows, split="train").map(
    lambda row: {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}, remove_columns="messages"
)
trainer = SFTTrainer(
    model=model,
    train_dataset=dataset,
    peft_config=LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(16, 30)),
        task_type="CAUSAL_LM",
    ),
    args=SFTConfig(
        output_dir=output,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=2e-3,
        adam_beta1=0.5,
        activation_checkpointing=False,
        save_strategy="no",
        use_cpu=not gpu,
        bf16=gpu,
    ),
)
trainer.train()
trainer.save_model(output)
