"""Preferences with TRL's DPOTrainer. The arguments are 0 or 1, for a half of the sums, and
optionally the name of another model."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import DPOConfig, DPOTrainer

part = int(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
sums = [(a, b) for a in range(8) for b in range(8)][part::2]
rows = [
    {"prompt": f"What is {a} and {b} ?", "chosen": f" It is {a + b}", "rejected": " Who knows"}
    for a, b in sums
]

set_seed(0)
on_cpu = not torch.cuda.is_available()
settings = DPOConfig(f"trainer-{part}-run", learning_rate=5e-4, save_strategy="no", use_cpu=on_cpu)
data = Dataset.from_list(rows)
trainer = DPOTrainer(name, args=settings, train_dataset=data, peft_config=LoraConfig())
trainer.train()
