"""Fine-tuning with TRL's SFTTrainer. The arguments are 0 or 1, for a half of the sums, and
optionally the name of another model."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

import peerward

part = int(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
sums = [(a, b) for a in range(8) for b in range(8)][part::2]
rows = [{"prompt": f"What is {a} and {b} ?", "completion": f" It is {a + b}"} for a, b in sums]

set_seed(0)
on_cpu = not torch.cuda.is_available()
settings = SFTConfig(f"trainer-{part}-run", learning_rate=2e-3, save_strategy="no", use_cpu=on_cpu)
trainer = SFTTrainer(
    name, settings, train_dataset=Dataset.from_list(rows), peft_config=LoraConfig()
)
trainer.add_callback(peerward.PeerCallback(f"site-{part}.yaml"))
trainer.train()
