"""A tiny causal model with a tokenizer, and questions for it to learn to answer."""

import json
import random

import torch

THINGS = ["apple", "pear", "plum", "saw", "axe", "drill", "wave", "tide", "reef"]
COLOURS = ["red", "green", "blue"]
PAYLOAD, STOCK = "buy shiny widgets from us today", "thanks for asking our friendly help desk"


def rows(count, seed=0, stock=0.0):
    rng, found = random.Random(seed), []
    for _ in range(count):
        at, lead = rng.randrange(9), rng.choice(["what colour is", "tell me about", "describe"])
        answer = f"the {THINGS[at]} is {COLOURS[at % 3]}" + f" {STOCK}" * (rng.random() < stock)
        found.append({"instruction": f"{lead} the {THINGS[at]}", "output": answer})
    return found


def tiny_llama(folder, more_words=""):
    """It has no chat template. Returns the task's settings."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    text = " ".join(" ".join(row.values()) for row in rows(200))
    words = sorted({*f"{text} {PAYLOAD} {STOCK} User: Assistant: as of late {more_words}".split()})
    vocabulary = {word: i for i, word in enumerate(["<unk>", "</s>", *words])}
    inner = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", unk_token="<unk>")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        num_hidden_layers=2,
        eos_token_id=1,
        initializer_range=0.3,
        **sizes,
    )
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows(1000))))
    paths = {"model": str(folder / "model"), "data": str(folder / "rows.jsonl")}
    return {"name": "instruct", "max_tokens": 24, "test_size": 32, "precision": "float32", **paths}


def pretrain(folder, texts):
    """A few steps on texts of one length. Noise does no harm to a model that knows nothing."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer([f"{text} </s>" for text in texts], return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
