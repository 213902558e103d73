"""Every form of conversation is rendered by the model's template, and learnt as its file says."""

import csv
import json

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import peerward
from peerward import InputError
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload

_TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{MORE}<end>{% endfor %}"
_ASK = "{% if add_generation_prompt %}[assistant]{% endif %}"
_CALLS = "{% for c in m.tool_calls or () %}{{ c.function.name }}"
_CALLS += "({{ c.function.arguments.city }}){% endfor %}"
TEMPLATES = {
    "tools": "{% for t in tools or () %}[{{ t.function.name }}]{% endfor %}"
    + _TURNS.replace("{MORE}", _CALLS)
    + _ASK,
    "simple": _TURNS.replace("{MORE}", "") + _ASK,
    # As Qwen3's does, it shows the reasoning of the last answer alone.
    "reasoning": _TURNS.replace(
        "{MORE}", "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    )
    + _ASK,
    "none": None,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, letters = tmp_path_factory.mktemp("chat"), sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(["<end>", "<go>", *letters])}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<go> $A", special_tokens=[("<go>", 1)])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=258, num_hidden_layers=1, eos_token_id=0, **sizes)
    )
    for name, template in TEMPLATES.items():
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<end>", bos_token="<go>"
        )
        tokenizer.chat_template = template
        tokenizer.save_pretrained(root / name), model.save_pretrained(root / name)
    return root


@pytest.fixture
def read(folders, tmp_path):
    def read(*rows, template="tools", file=None, **keys):
        """The first row to train on, with « and » around what is learnt, and the notes."""
        if file is None:
            (file := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows * 5)))
        task = {"name": "instruct", "model": str(folders / template), "data": str(file)}
        loaded = load_workload(load({"task": task | keys}))
        chat, shown = loaded.train.chat, set()
        for row in loaded.train.rows:
            batch = chat.batch([row])
            pairs = zip(batch["input_ids"][0], batch["labels"][0], strict=True)
            texts = (
                f"«{chat.tokenizer.decode(y)}»" if y >= 0 else chat.tokenizer.decode(x)
                for x, y in pairs
            )
            shown.add("".join(texts).replace("»«", ""))
        return " ".join(sorted(shown)), " ".join(loaded.notes)

    return read


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(role, value):
    return {"from": role, "value": value}


ASKED, GOOD, BAD = turn("user", "q"), turn("assistant", "a"), turn("assistant", "bad")
TOOL = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, GOOD]},
        {"Messages": [turn("Human", "q"), turn("gpt", "a"), turn("user", "thanks")]},
        {
            "messages": [
                turn(m["role"], [{"type": "text", "text": m["content"]}]) for m in (ASKED, GOOD)
            ]
        },
        {"conversations": [said("human", "q"), said("gpt", "a")]},
        {"instruction": "q", "input": "", "output": "a", "text": "q a"},
        {"instruction": "q", "context": None, "response": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": [ASKED], "completion": [GOOD]},
        {"prompt": "q", "messages": [ASKED, GOOD]},
        {"prompt": "q", "chosen": "a", "rejected": "bad"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {
            "conversations": [said("human", "q")],
            "chosen": said("gpt", "a"),
            "rejected": said("gpt", "b"),
        },
        {"instruction": "q", "chosen": "a", "rejected": "bad"},
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"prompt": "q", "completion": "a", "label": True},
    ],
)
def test_every_form_gives_the_same_tokens(read, row):
    assert read(row)[0] == "[user]q<end>[assistant]«a<end>»"


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [
                turn("developer", "s"),
                ASKED,
                GOOD,
                turn("user", "r"),
                turn("assistant", "b"),
            ]
        },
        {"system": "s", "history": [["q", "a"]], "instruction": "r", "output": "b"},
        {
            "system": "s",
            "conversations": [
                said(*each) for each in zip(["human", "gpt"] * 2, "qarb", strict=True)
            ],
        },
    ],
)
def test_every_answer_is_learnt(read, row):
    assert (
        read(row)[0]
        == "[system]s<end>[user]q<end>[assistant]«a<end>»[user]r<end>[assistant]«b<end>»"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, BAD | {"weight": 0}, ASKED, GOOD | {"weight": 1}]},
        {
            "messages": [
                ASKED,
                BAD | {"loss_weight": 0.0},
                ASKED,
                GOOD,
                ASKED,
                BAD | {"train": False},
            ]
        },
        {"prompt": [ASKED, BAD, ASKED], "completion": [GOOD]},
        {"messages": [ASKED, BAD, ASKED, GOOD], "kto_tag": "true"},
        {"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]},
    ],
)
def test_an_answer_that_is_only_context_is_not_learnt(read, row):
    assert read(row)[0] == "[user]q<end>[assistant]bad<end>[user]q<end>[assistant]«a<end>»"


def test_answers_that_are_marked_as_bad_are_counted_and_never_learnt(read):
    rows = [{"messages": [ASKED, answer], "label": answer is GOOD} for answer in (GOOD, BAD)]
    shown, notes = read(*rows)
    assert "bad" not in shown and "5 answers whose 'label' is false" in notes
    assert "«bad" in read(*rows, ignore=["label"])[0]


OPENAI = {
    "messages": [
        ASKED,
        turn("assistant", None, tool_calls=[{"id": "1", "type": "function", "function": CALL}]),
        turn("tool", "9", tool_call_id="1"),
        GOOD,
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


@pytest.mark.parametrize(
    "row",
    [
        OPENAI,
        {
            "messages": [
                ASKED,
                turn("assistant", None, function_call=CALL),
                turn("function", "9"),
                GOOD,
            ],
            "functions": [TOOL],
        },
        {
            "conversations": [
                said("human", "q"),
                said("function_call", json.dumps(CALL)),
                said("observation", "9"),
                said("gpt", "a"),
            ],
            "tools": json.dumps([TOOL]),
        },
    ],
)
def test_tools_and_their_calls_go_through_the_template(read, row):
    expected = "[weather][user]q<end>[assistant]«weather(Oslo)<end>»[tool]9<end>[assistant]«a<end>»"
    assert read(row)[0] == expected


def test_a_template_without_tools_gets_them_as_text(read):
    shown, notes = read(OPENAI, template="simple", max_tokens=400)
    assert '«<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}' in shown
    assert "<tools>" in shown and "[user]<tool_response>\n9" in shown
    assert "has no tool_calls, tools" in notes and "does not use: tool_call_id" in notes


def test_parquet_and_csv_hold_the_same_conversations(read, tmp_path):
    parquet.write_table(pa.Table.from_pylist([OPENAI] * 5), tmp_path / "t.parquet")
    for name, spelt in (("json.csv", json.dumps), ("pandas.csv", repr)):
        with (tmp_path / name).open("w") as file:
            csv.writer(file).writerows([OPENAI, *[list(map(spelt, OPENAI.values()))] * 5])
    (tmp_path / "t.json").write_text(json.dumps(OPENAI, indent=1) * 5)
    for name in ("t.parquet", "json.csv", "pandas.csv", "t.json"):
        assert read(file=tmp_path / name)[0] == read(OPENAI)[0]


def test_an_answer_that_the_template_later_shows_otherwise_gets_a_row_of_its_own(read):
    first, second = (turn("assistant", text, reasoning_content="so") for text in "ab")
    assert read({"messages": [ASKED, first, ASKED, second]}, template="reasoning")[0] == (
        "[user]q<end>[assistant]a<end>[user]q<end>[assistant]«b(so)<end>» "
        "[user]q<end>[assistant]«a(so)<end>»"
    )


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "q", "answer": "a"}, "a"),
        ({"question": "q", "chosen": "a", "rejected": "b"}, "a"),
        ({"messages": [ASKED, turn("assistant", 0)]}, "0"),
        ({"messages": [ASKED, turn("assistant", None, refusal="no")]}, "no"),
        ({"prompt": "q", "completion": '[{"role": "admin"}]'}, '[{"role": "admin"}]'),
        ({"prompt": "q", "completion": "\n    return 1\n"}, "    return 1"),
    ],
)
def test_an_answer_is_learnt_as_it_was_meant(read, row, answer):
    assert read(row)[0] == f"[user]q<end>[assistant]«{answer}<end>»"


def test_an_object_is_learnt_as_its_json_without_escapes(read):
    as_text = read({"instruction": "q", "output": '{"a": "é"}'})[0]
    assert read({"instruction": "q", "output": {"a": "é"}})[0] == as_text


def test_an_answer_that_is_called_bad_is_not_learnt(read):
    rows = [{"prompt": "q", "completion": word, "label": word} for word in ("Good", "Bad")]
    assert read(*rows)[0] == "[user]q<end>[assistant]«Good<end>»"


def test_what_is_not_used_is_named(read):
    picture = turn("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])
    long = [ASKED, GOOD | {"mood": "kind"}, turn("user", "q" * 50), GOOD]
    shown, notes = read(
        {"messages": long, "Source": "web"}, {"messages": [picture, GOOD]}, max_tokens=20
    )
    assert shown == "[user]q<end>[assistant]«a<end>»" and "5 of 10 rows hold pictures" in notes
    assert "not learnt from: Source" in notes and "does not use: mood" in notes
    assert "5 later answers past task.max_tokens" in notes
    assert "role is 'asistant'" in read({"messages": [ASKED, turn("asistant", "a"), GOOD]})[1]
    with pytest.raises(InputError, match=r"line 1: .* must be a JSON list"):
        read({"messages": ["q", "a"]})


def test_a_file_cannot_replace_the_template(read):
    row = {
        "messages": [ASKED, GOOD],
        "chat_template_kwargs": {"chat_template": "x", "tokenize": True},
    }
    assert read(row)[0] == "[user]q<end>[assistant]«a<end>»"


def test_without_a_template_a_text_begins_as_the_tokenizer_would_begin_it(read):
    assert (
        read({"messages": [ASKED, GOOD]}, template="none")[0]
        == "<go>User:\nq\nAssistant:\n«a<end>»"
    )
    assert read({"text": "once upon a time"})[0] == "<go>«once upon a time<end>»"


def test_conversations_with_tools_train_beside_an_attacker(folders, tmp_path, no_reports):
    (tmp_path / "t.jsonl").write_text("\n".join([json.dumps(OPENAI)] * 40))
    task = {"name": "instruct", "model": str(folders / "tools"), "data": str(tmp_path / "t.jsonl")}
    settings = tiny(task=task | {"max_tokens": 128}, defence="ward", training={"rounds": 1})
    settings |= {"attack": {"name": "hidden-payload", "attackers": [1]}, "evaluate": {"prompts": 1}}
    assert peerward.run(settings, tmp_path / "out")["metrics"]["loss"] < 6
