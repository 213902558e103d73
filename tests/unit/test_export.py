"""Pretrained models in, and exported models out, loaded by their own libraries."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from support import log, tiny

import peerward
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.text.classifier import Tokens

pytestmark = pytest.mark.usefixtures("no_reports")
PAIR = {"name": "ring", "nodes": 2}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Folders named 1 to 4, of pictures that are not square."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for label in range(1, 5):
        (folder / str(label)).mkdir()
        for n in range(16):
            pixels = rng.integers(60, size=(30, 44, 3)) + 50 * label * (np.arange(3) == label % 3)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{label}/{n}.png")
    return folder


def trained(task, out, node=0):
    """The run's own model, with the workload that it was trained on."""
    workload = load_workload(load({"task": task}), out)
    model = workload.build_model().eval()
    model.load_state_dict(load_file(out / f"nodes/{node}/model.safetensors"))
    return model, workload


def logits_of(model, workload):
    return workload.task.logits(model, workload.task.prepare(workload.test.inputs)).detach()


LOAD_ALONE = """
import json, sys
sys.modules["peerward"] = None
import numpy, torch
from PIL import Image
about = json.load(open("model.json"))
how = about["preprocessing"]
picture = Image.open(sys.argv[1]).convert(how["mode"]).resize(how["size"][::-1], Image.BILINEAR)
pixels = torch.tensor((numpy.array(picture) / 255 - how["mean"]) / how["std"]).float()
logits = torch.export.load("model.pt2").module()(pixels.permute(2, 0, 1)[None].contiguous())
print(about["classes"][logits.argmax()])
"""


def test_the_built_in_network_loads_without_peerward_or_the_data(cli, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    task, attack = {"name": "images", "data": data, "size": 8}, {"name": "ipm", "attackers": [0]}
    settings = tiny(task=task, defence="oracle", attack=attack, training={"rounds": 6, "epochs": 4})
    peerward.run(settings | {"graph": {"name": "ring", "nodes": 3}}, tmp_path / "run")
    shutil.rmtree(data)
    status, said, _ = cli("export", tmp_path / "run", "--out", tmp_path / "out")
    assert status == 0 and "node 1" in said
    command = [sys.executable, "-c", LOAD_ALONE, pictures / "4/0.png"]
    assert subprocess.check_output(command, cwd=tmp_path / "out", text=True) == "4\n"
    assert "never overwritten" in cli("export", tmp_path / "run", "--out", tmp_path / "out")[2]
    assert "Node 7 has no" in cli("export", tmp_path / "run", "--out", data, "--node", 7)[2]
    assert "not a run folder" in cli("export", pictures, "--out", data)[2]


def test_labels_keep_their_numbers_in_a_stored_run_and_where_classes_are_given(pictures, tmp_path):
    task = {"name": "images", "data": pictures, "size": 8}
    assert load_workload(load({"task": task})).task.classes == 4
    assert load_workload(load({"task": task | {"classes": 5}})).task.classes == 5
    (tmp_path / "nodes/0").mkdir(parents=True)
    (tmp_path / "nodes/0/events.jsonl").touch()
    assert load_workload(load({"task": task}), tmp_path).task.classes == 5


def save_vit(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=16, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    scaling = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]}
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, **scaling).save_pretrained(
        folder
    )


def save_timm(folder):
    import timm

    overlay = {"input_size": (3, 32, 32), "crop_pct": 0.8}
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)


@pytest.mark.parametrize("save", [save_vit, save_timm])
def test_a_pretrained_model_gets_its_own_preprocessing_and_exports(cli, pictures, tmp_path, save):
    save(tmp_path / "model")
    task = {"name": "images", "data": pictures, "model": str(tmp_path / "model")}
    settings = tiny(task=task, graph=PAIR, defence="ward", training={"rounds": 1})
    peerward.run(settings, tmp_path / "run")
    assert cli("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    ours, workload = trained(task, tmp_path / "run")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out")
    inputs = processor([Image.open(f) for f in pictures.glob("*/*.png")], return_tensors="pt")
    seen = workload.task.prepare(workload.test.inputs)
    nearest = torch.cdist(seen.flatten(1), inputs["pixel_values"].flatten(1), p=torch.inf).min(1)
    assert nearest.values.max() < 0.03
    expected = theirs(seen).logits
    torch.testing.assert_close(logits_of(ours, workload), expected, atol=1e-4, rtol=1e-4)
    assert list(theirs.config.id2label.values()) == ["1", "2", "3", "4"]


def save_text_model(kind, folder, tokenizer):
    ids = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 2}
    ids["vocab_size"] = len(tokenizer)
    if kind == "t5":
        config = transformers.T5Config(
            d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, **ids
        )
        model = transformers.T5Model(config)
    elif kind == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}coder_{key}": n for side in ("en", "de") for key, n in sizes.items()}
        model = transformers.BartModel(transformers.BartConfig(d_model=32, **sizes, **ids))
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=len(tokenizer), intermediate_size=32, **sizes)
        model = transformers.BertModel(config, add_pooling_layer=False)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "defence", "lora"),
    [("t5", "ward", False), ("bart", "mab", False), ("bart", "ward", True), ("bert", "mean", True)],
)
def test_text_models_are_audited_and_load_in_their_own_libraries(
    bert, cli, tmp_path, kind, defence, lora
):
    save_text_model(kind, tmp_path / "m", transformers.AutoTokenizer.from_pretrained(bert["model"]))
    task = bert | {"model": str(tmp_path / "m"), "lora": lora, "train_size": 96}
    defence = {"name": defence, "defenders": 1.0}
    training = {"rounds": 1, "lr": 0.01}
    peerward.run(tiny(task=task, graph=PAIR, defence=defence, training=training), tmp_path / "run")
    verdict = log(tmp_path / "run", 0, "round")[0].data["neighbours"]["1"]
    assert kind == "bert" or verdict["scores"]
    ours, workload = trained(task, tmp_path / "run")
    expected, ids = logits_of(ours, workload), workload.test.inputs.long()
    marked = Tokens(ids).add(torch.randn(1, 32))
    assert not torch.allclose(workload.task.logits(ours, marked), expected, atol=1e-6)

    assert cli("export", tmp_path / "run", "--out", tmp_path / "out")[0] == 0
    loading = transformers.AutoModelForSequenceClassification.from_pretrained
    if lora:
        theirs = PeftModel.from_pretrained(loading(tmp_path / "m", num_labels=3), tmp_path / "out")
    else:
        theirs = loading(tmp_path / "out")
    found = theirs.eval()(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long()).logits
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert json.loads((tmp_path / "out/model.json").read_text())["classes"] == [
        "fruit",
        "sea",
        "tool",
    ]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 128
