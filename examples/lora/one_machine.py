"""LoRA with the Hugging Face Trainer. The arguments are 0 or 1, for a half of the sentences, and
optionally the name of another model."""

import random
import sys

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

part = int(sys.argv[1])
name = sys.argv[2] if len(sys.argv) > 2 else "distilbert/distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(name)
topics = [["apple", "pear", "plum"], ["saw", "axe", "drill"], ["wave", "tide", "reef"]]
draw = random.Random(part).choice
rows = [
    {**tokenizer(f"the {draw(['old', 'new', 'big'])} {draw(topics[n % 3])}"), "labels": n % 3}
    for n in range(300)
]

set_seed(0)
base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
lora = LoraConfig(
    task_type="SEQ_CLS", target_modules="all-linear", exclude_modules="pre_classifier"
)
model = get_peft_model(base, lora)
arguments = TrainingArguments(f"trainer-{part}-run", learning_rate=3e-3, save_strategy="no")
trainer = Trainer(model, arguments, train_dataset=rows[:240], processing_class=tokenizer)
trainer.train()

found = trainer.predict(rows[240:])
print(f"test accuracy {100 * (found.predictions.argmax(1) == found.label_ids).mean():.1f}")
