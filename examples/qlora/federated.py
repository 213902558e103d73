"""QLoRA on a base of 4 bits, with TRL. The arguments are 0 or 1, for a half of the sums, and
optionally the name of another model."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

import peerward

part = int(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
sums = [(a, b) for a in range(8) for b in range(8)][part::2]
rows = [{"prompt": f"What is {a} and {b} ?", "completion": f" It is {a + b}"} for a, b in sums]

four_bits = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
base = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits)

set_seed(0)
on_cpu = not torch.cuda.is_available()
settings = SFTConfig(f"trainer-{part}-run", learning_rate=2e-3, save_strategy="no", use_cpu=on_cpu)
trainer = SFTTrainer(
    base, settings, train_dataset=Dataset.from_list(rows), peft_config=LoraConfig()
)
trainer.add_callback(peerward.PeerCallback(f"site-{part}.yaml"))
trainer.train()
