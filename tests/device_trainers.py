"""For `make gpu-check`: the examples, each as two sites that share the machine's first GPU."""

import shutil
import sys
from functools import partial
from importlib.util import find_spec

from language import pretrain, tiny_llama
from scripts import sites
from support import ROOT, Process, log, write

NEEDS = {
    "lightning": ["lightning"],
    "sft": ["trl"],
    "dpo": ["trl"],
    "qlora": ["trl", "bitsandbytes"],
}
SUMS = [f"What is {a} and {b} ? It is {a + b}" for a in range(8) for b in range(8)]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def example(name, bert, device, out):
    assert all(map(find_spec, NEEDS.get(name, ()))), "Install the extra 'external'."
    folder, model = shutil.copytree(ROOT / "examples" / name, out), []
    for site in sites(2):
        write(folder / f"site-{site['id']}.yaml", site | {"out": f"run-{site['id']}"})
    if "trl" in NEEDS.get(name, ()):
        model = [tiny_llama(folder, " ".join([*SUMS, "Who knows"]))["model"]]
        pretrain(folder / "model", SUMS)
    model = [bert] if name == "lora" else model
    command = [sys.executable, *(TORCHRUN if name == "fsdp" else ()), "federated.py"]
    variables = {"CUDA_VISIBLE_DEVICES": "0" if device == "cuda" else "", "OMP_NUM_THREADS": "1"}
    running = [
        Process([*command, node, *model], folder / f"{node}.txt", variables, cwd=folder)
        for node in range(2)
    ]
    texts = [each.succeeds() for each in running]
    # Under FSDP the peer's own copy is in host memory, so the script says where it trains.
    said = texts[0] if name == "fsdp" else f"on {log(folder / 'run-0', 0, 'start')[-1].device}"
    assert f"on {device}" in said, "it ran on another device"
    assert any(each.neighbours[1].weight for each in log(folder / "run-0", 0, "round"))


def checks(bert, device):
    names = ("lora", "accelerate", "fsdp", *NEEDS)
    return {f"example {name}": partial(example, name, bert, device) for name in names}
