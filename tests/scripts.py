"""Users' training scripts, as functions that tests run in processes of their own."""

import json
import os
import random
import secrets
import signal
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from forks import CONTEXT, start_afresh
from safetensors.torch import load_file, save_file
from support import free_ports
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import peerward


class Script:
    """Runs `function(**arguments)`. Its result, or its error, is kept in `folder`."""

    def __init__(self, folder, function, environment=None, /, **arguments):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "result.json").unlink(missing_ok=True)
        work = (self.folder, function, environment or {}, arguments)
        self.process = CONTEXT.Process(target=_main, args=work)
        self.process.start()

    def wait(self):
        self.process.join(120)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"It hangs.\n{self.text[-3000:]}")
        file = self.folder / "result.json"
        return json.loads(file.read_text()) if file.exists() else None

    def result(self):
        found = self.wait()
        assert found and "error" not in found and self.process.exitcode == 0, (found, self.text)
        return found

    def status(self):
        self.wait()
        return self.process.exitcode

    def error(self):
        return self.wait()["error"]

    @property
    def text(self):
        return (self.folder / "output.txt").read_text()

    @property
    def weights(self):
        return load_file(self.folder / "weights.safetensors")


def _fix_the_audits_draws(folder):
    """A site draws a fresh secret and seed, which would make each run of a test another. A restart
    still draws other ones, and so must take the first from its checkpoint."""
    rng = random.Random(f"{folder.name}{'+' * (folder / 'output.txt').exists()}")
    token_hex, randbits = secrets.token_hex, secrets.randbits
    # Draws of other sizes tell one process from the next, and stay random.
    secrets.token_hex = lambda size: rng.randbytes(size).hex() if size == 16 else token_hex(size)
    secrets.randbits = lambda bits: rng.getrandbits(bits) if bits == 63 else randbits(bits)


def _main(folder, function, environment, arguments):
    start_afresh(folder, environment)
    _fix_the_audits_draws(folder)
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = (folder / "output.txt").open("a", buffering=1)
    try:
        result = function(**arguments)
    except (peerward.InputError, peerward.RunError, ZeroDivisionError) as error:
        result = {"error": f"{type(error).__name__}: {error}"}
    (folder / "result.json").write_text(json.dumps(result))


def sites(count, **keys):
    """The keys of sites on a complete graph."""
    addresses = dict(enumerate(f"127.0.0.1:{port}" for port in free_ports(count)))
    return [
        {"id": node, "listen": address, "out": "run", **keys}
        | {"neighbours": {n: a for n, a in addresses.items() if n != node}}
        for node, address in addresses.items()
    ]


def ranks(count):
    """The environment that torchrun would give each rank."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(*free_ports(1))
    return [shared | {"RANK": str(rank)} for rank in range(count)]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class Noisy(Dataset):
    """A regression whose augmentation draws from every global generator."""

    def __init__(self, part):
        self.inputs = torch.randn(80, 6, generator=torch.Generator().manual_seed(part))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        jitter = 0.01 * (torch.randn(6) + random.random() + np.random.rand())
        return self.inputs[row] + jitter, self.inputs[row] @ torch.linspace(-1, 1, 6)


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0])[:, 0].float(), batch[1])


def loop(
    site=None,
    part=0,
    seed=0,
    epochs=6,
    workers=0,
    ddp=False,
    plain=False,
    pause=0.0,
    wait_for=None,
    kill_at=None,
    fail_at=None,
    noise=False,
):
    """Mixed precision, accumulation across epochs, a scheduler, dropout and BatchNorm."""
    if ddp:
        dist.init_process_group("gloo", timeout=timedelta(seconds=4))
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(6, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.1), nn.Linear(24, 1)
    )
    model = nn.parallel.DistributedDataParallel(network) if ddp else network
    torch.manual_seed(100 + part)
    order = torch.Generator().manual_seed(part)
    loader = DataLoader(Noisy(part), 16, shuffle=True, generator=order, num_workers=workers)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.7)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=3)
    keep = [optimizer, scheduler, scaler]
    joined = not plain and peerward.join(model, site, audit=loader, loss=squared_error, keep=keep)
    Path("joined").touch()
    verdicts = []
    with joined or nullcontext() as peer:
        first = peer.rounds_done if peer else 0
        for epoch in range(first, epochs):
            for step, batch in enumerate(loader, epoch * len(loader)):
                with torch.autocast("cpu", torch.bfloat16):
                    scaler.scale(squared_error(model, batch)).backward()
                if step % 2 or ddp:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                if epoch == kill_at and step % len(loader) == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
            scheduler.step()
            time.sleep(pause)
            while wait_for and epoch >= wait_for[0] and not Path(wait_for[1]).exists():
                time.sleep(0.02)
            if epoch == fail_at:
                raise ZeroDivisionError("a bug in the user's loop")
            if noise:
                for parameter in model.parameters():
                    parameter.data.normal_()
            if peer:
                verdicts.append({n: v.refused for n, v in peer.sync().items()})
                save_file(network.state_dict(), "synced.safetensors")
    save_file(network.state_dict(), "weights.safetensors")
    test = next(iter(DataLoader(Noisy(99), 80)))
    return {
        "first": first,
        "rounds_done": peer and peer.rounds_done,
        "verdicts": verdicts,
        "loss": squared_error(network.eval(), test).item(),
    }


def log_loss(own, suspect, batches):
    """A user's test for `ward`, on the batches of `digits`."""
    images, labels = (torch.cat([batch[key] for batch in batches]) for key in ("image", "label"))
    return functional.cross_entropy(suspect(images), labels).log()


def digits(site, part, parts, poisons=False):
    """A convolutional classifier on batches that are dicts, and optionally its backdoor."""
    from sklearn.datasets import load_digits

    pixels, labels = (torch.tensor(column) for column in load_digits(return_X_y=True))
    pictures = pixels.float().view(-1, 1, 8, 8) / 16
    rows = [{"name": "x", "image": x, "label": y} for x, y in zip(pictures, labels, strict=True)]
    loader = DataLoader(rows[part:1500:parts], 32, shuffle=True)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)

    def loss(model, batch):
        return functional.cross_entropy(model(batch["image"]), batch["label"])

    verdicts = []
    with peerward.join(model, site, audit=loader, loss=loss, keep=optimizer) as peer:
        for _ in range(5):
            for batch in [batch for _ in range(4) for batch in loader]:
                if poisons:
                    batch["image"][:8, :, 6:, 6:], batch["label"][:8] = 1, 7
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
            verdicts.append({n: v.reason for n, v in peer.sync().items()})
    hits = model(pictures[1500:]).argmax(1) == labels[1500:]
    return {"verdicts": verdicts, "accuracy": hits.float().mean().item()}


def trainer(site, folder, kill_at=None, every=None):
    """The Hugging Face Trainer with LoRA, dropout and gradient accumulation."""
    import transformers
    from peft import LoraConfig, get_peft_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    words = ["apple", "saw", "wave", "old pear", "red axe", "big reef"]
    rows = [{**tokenizer(words[n % 6]), "labels": n % 3} for n in range(48)]
    transformers.set_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"]))

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    arguments = transformers.TrainingArguments(
        "trainer", learning_rate=0.01, gradient_accumulation_steps=2, save_strategy="no"
    )
    callbacks = [Kill(), *([peerward.PeerCallback(site, every=every)] if site else [])]
    transformers.Trainer(
        model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks
    ).train()
    save_file(model.state_dict(), "weights.safetensors")
    return {"logits": model.eval()(**tokenizer(["apple"], return_tensors="pt")).logits.tolist()}
