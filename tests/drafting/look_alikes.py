"""Configs in the manner of each tool's published examples."""

AXOLOTL = """
base_model: acme/chat-1b
trust_remote_code: true
load_in_8bit: false
load_in_4bit: true
adapter: qlora
lora_model_dir:
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
datasets:
  - {path: acme/tickets, type: chat_template, split: "train[:20%]", field_messages: turns, roles_to_train: [bot]}
  - {path: acme/more, type: alpaca}
sequence_len: 4096
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
optimizer: paged_adamw_32bit
learning_rate: 2e-4
warmup_ratio: 0.1
group_by_length: true
bf16: auto
gradient_checkpointing: offload
xformers_attention: true
hub_model_id: acme/tuned
hf_token: hf_secret
wandb_project: tickets
"""

LLAMA_FACTORY = """
model_name_or_path: acme/chat-1b
quantization_bit: 4
stage: sft
finetuning_type: lora
lora_rank: 16
lora_target: q_proj, v_proj
dataset: tickets,identity
template: llama3
max_samples: 1000
per_device_train_batch_size: 1
learning_rate: 1.0e-4
num_train_epochs: 3.0
warmup_ratio: 0.1
bf16: true
output_dir: saves/tickets
"""

TRL = """
model_name_or_path: acme/chat-1b
torch_dtype: bfloat16
load_in_4bit: true
use_peft: true
lora_target_modules: [all-linear]
dataset_name: acme/tickets
dataset_train_split: train_sft
max_seq_length: 2048
gradient_checkpointing: false
optim: adamw_hf
warmup_steps: 10
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
push_to_hub: true
"""
