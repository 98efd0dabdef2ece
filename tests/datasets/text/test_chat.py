import json
import multiprocessing
import random
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, decoders, processors

import towerfeed
from tests import tokenizers_made as made
from tests.tokenizers_made import lists
from towerfeed import DataError, tokenize_chat

SPECIAL = "<e>", "<s>", "<end>", "<call>", "<user>", "<assistant>", "<system>", "<tool>"


def each_turn(reply, other, before="", prompt="", after=""):
    """A template in which « and » stand for the marks of a generation."""
    turn = f"{{% if m.role == 'assistant' %}}{reply}{{% else %}}{other}{{% endif %}}"
    asks = f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{turn}{{% endfor %}}{after}{asks}"


HEAD, LINE = "<s>{{ m.role + '\\n' }}", "{{ '\\n' }}"
TURN, PROMPT = HEAD + "{{ m.content }}<e>" + LINE, "<s>assistant" + LINE
THOUGHT = (
    "{% set parts = m.content.split('</think>') %}{% if not loop.last %}«{{ parts[-1] }}<e>»"
    "{% elif parts | length > 1 %}«<think>{{ parts[0] | replace('<think>', '') | trim }}</think>"
    "{{ parts[-1] }}<e>»{% else %}<think></think>«{{ m.content }}<e>»{% endif %}"
)
TEMPLATES = {
    "chatml": each_turn(HEAD + "«{{ m.content }}<e>»" + LINE, TURN, prompt=PROMPT),
    "trims, with a BOS": each_turn(
        "<assistant>«{{ m.content | trim }}<end>»",
        "<{{ m.role }}>{{ m.content | trim }}<end>",
        before="{{ bos_token }}",
        after="{{ eos_token }}",
    ),
    "folds the system prompt in": each_turn(
        " «{{ m.content.strip() }} <e>»",
        "{% if m.role == 'user' %}<s>[INST] {% if loop.index0 == 1 %}{{ messages[0].content }}"
        "{% endif %}{{ m.content }} [/INST]{% endif %}",
    ),
    "drops earlier thoughts": each_turn(HEAD + THOUGHT + LINE, TURN, prompt=PROMPT),
    "drops earlier turns": each_turn(
        "{% if loop.revindex < 4 %}" + HEAD + "«{{ m.content }}<e>»{% endif %}", TURN
    ),
    "skips empty replies": each_turn(
        "{% if m.content %}" + HEAD + "«{{ m.content }}<e>»{% endif %}", TURN
    ),
    "rewrites": each_turn(HEAD + "«{{ m.content | upper | replace('I', 'ii') }}<e>»", TURN),
    "always prompts": each_turn(HEAD + "«{{ m.content }}<e>»" + LINE, TURN, after=PROMPT),
    "ends in plain text": each_turn("Bot:«{{ m.content }}[stop]»" + LINE, "{{ m.content }}" + LINE),
    "ends in plain text, then a special token": each_turn(
        "<assistant>«{{ m.content }}[stop]{% if loop.last %}<e>{% endif %}»",
        "<user>{{ m.content }}",
    ),
    "ends only the last": each_turn(
        "<assistant>«{{ m.content }}{% if loop.last %}<e>{% endif %}»", "<user>{{ m.content }}"
    ),
    "ends the last otherwise": each_turn(
        HEAD + "«{{ m.content }}{{ '<e>' if loop.last else '<end>' }}»",
        HEAD + "{{ m.content }}<end>",
    ),
}
SAID = ["", "hi", " hi ", "\nab", ":a", "assistant", "<s>assistant\n", "<e>", "é😀", "\U000f0000"]
SAID += ["<think> a </think>b", "[/INST]", "hi<e>\n<s>user\nhi"]


@pytest.fixture(autouse=True)
def _few_pieces(monkeypatch):
    monkeypatch.setattr("towerfeed.inputs.caching.pieces._FEWEST_PIECES", 2)


def tiny(template=TEMPLATES["chatml"], marks=False, **options):
    backend = made.byte_level(special=SPECIAL)
    backend.decoder = decoders.ByteLevel()
    opens, closes = ("{% generation %}", "{% endgeneration %}") if marks else ("", "")
    template = template.replace("«", opens).replace("»", closes)
    return made.wrapped(
        backend, eos_token="<e>", bos_token="<s>", chat_template=template, **options
    )


def talk(*said, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(said)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def as_json(*chats):
    return towerfeed.from_arrays({"messages": [json.dumps(chat) for chat in chats]})


def random_chats(count):
    draws = random.Random(0)
    said = (draws.choices(SAID, k=draws.choice([2, 2, 3, 4, 6])) for _ in range(count))
    return [talk(*each, system=draws.choice([None, "hi"])) for each in said]


def replies(tokenizer, source, key="labels"):
    """Each row's runs of labels, as text."""
    runs = [
        np.split(row, np.flatnonzero(np.diff(np.less(row, 0))) + 1) for row in lists(source, key)
    ]
    return [[tokenizer.decode(run) for run in row if run[0] >= 0] for row in runs]


def assert_as_marked(source, marked, chats):
    for ids, labels, chat in zip(lists(source), lists(source, "labels"), chats, strict=True):
        right = marked.apply_chat_template(chat, return_assistant_tokens_mask=True)
        assert ids == right["input_ids"]
        assert labels == np.where(right["assistant_masks"], ids, -100).tolist(), chat


@pytest.mark.filterwarnings("ignore:.*have no label")
@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_those_that_marks_would_give(name):
    chats, marked = random_chats(80), tiny(TEMPLATES[name], marks=True)
    assert_as_marked(tokenize_chat(as_json(*chats), tiny(TEMPLATES[name])), marked, chats)
    assert_as_marked(tokenize_chat(as_json(*chats[:9]), marked), marked, chats[:9])


def test_smollm2_whose_template_has_no_marks():
    tokenizer = made.real(made.SMOL)
    chats = [talk("Hi", "Hi", "Again", "", system="Hi"), talk("a", "\nb", "c")]
    source = tokenize_chat(as_json(*chats), tokenizer)
    assert lists(source) == [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]
    assert replies(tokenizer, source) == [["Hi<|im_end|>", "<|im_end|>"], ["\nb<|im_end|>"]]


def test_a_token_across_the_edge_counts_unless_it_takes_only_spaces():
    tokenizer = tiny(each_turn("Bot: {{ m.content }}<e>", "{{ m.content }}"))
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    source = tokenize_chat(as_json(talk("a", "hi"), talk("a", "  \n")), tokenizer)
    assert replies(tokenizer, source) == [[" hi<e>"], ["   \n<e>"]]
    tokenizer = tiny(each_turn("<bot>{{ m.content }}<e>", "{{ m.content }}"))
    tokenizer.add_tokens([AddedToken("<bot>", rstrip=True, special=True)])
    assert replies(tokenizer, tokenize_chat(as_json(talk("a", " b")), tokenizer)) == [["b<e>"]]


def test_the_next_turns_header_is_no_end_token():
    tokenizer = tiny("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>")
    with pytest.warns(UserWarning, match="no end token"):
        source = tokenize_chat(as_json(talk("a", "b", "c", "d")), tokenizer)
    assert replies(tokenizer, source) == [["b", "d"]]


@pytest.mark.filterwarnings("error:.*JSON text")
@pytest.mark.parametrize("keys", [None, ["messages"]])
def test_calls_of_tools_are_labelled_and_their_results_are_not(tmp_path, keys):
    reply = "{% if m.calls %}{{ m.calls | tojson }}<call>{% else %}{{ m.content }}<e>{% endif %}"
    tokenizer = tiny(each_turn(HEAD + reply + LINE, TURN))
    chat = talk("a", None, "7", "It is 7")
    chat[1]["calls"], chat[2]["role"] = [{"f": 1}], "tool"
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    source = tokenize_chat(towerfeed.from_json(path, keys), tokenizer)
    assert lists(source) == [tokenizer.apply_chat_template(chat)["input_ids"]]
    assert replies(tokenizer, source) == [['[{"f": 1}]<call>', "It is 7<e>"]]


OFFERS = "{% if tools %}<s>{{ tools | tojson }}<e>{% endif %}" + TEMPLATES["rewrites"]
OFFERED = [[{"name": "f", "takes": {"x": 1}}], None, [], [{"name": "g"}, {"name": "h"}]]


@pytest.mark.filterwarnings("ignore:.*JSON text")
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("write", [lambda tools: tools, json.dumps])
def test_a_rows_tools_go_to_the_template(tmp_path, write, named):
    chat, tokenizer = talk("a", "b"), tiny(OFFERS)
    if named:
        plain = tiny(TEMPLATES["rewrites"]).chat_template
        tokenizer.chat_template = {"default": plain, "tool_use": tokenizer.chat_template}
    rows = [{"messages": chat, "tools": write(tools)} for tools in OFFERED]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    source = tokenize_chat(towerfeed.from_json(path), tokenizer)
    right = [tokenizer.apply_chat_template(chat, tools or None)["input_ids"] for tools in OFFERED]
    assert lists(source) == right and len(right[0]) > len(right[1])
    assert replies(tokenizer, source) == [["B<e>"]] * 4
    assert lists(tokenize_chat(towerfeed.from_json(path, "messages"), tokenizer)) == [right[1]] * 4
    with pytest.warns(UserWarning, match="takes no tools"):
        tokenize_chat(towerfeed.from_json(path), tiny())


@pytest.mark.parametrize(
    "columns", [{"tools": ['"f"']}, {"tools": ["[1]"]}, {"tools": [1]}, {"tools/name": ["f"]}]
)
def test_tools_that_cannot_be_read_are_an_error(columns):
    source = as_json(talk("a", "b")).with_columns(columns)
    with pytest.raises((ValueError, DataError), match="with select"):
        tokenize_chat(source, tiny(OFFERS))
    assert len(tokenize_chat(source.select("messages"), tiny(OFFERS))) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("{{ m.content }}<e>{{ m.content }}<e>", "cannot tell where"),
        ("{{ m.content | length }}:{{ m.content }}<e>", "cannot tell where"),
        ("{{ m.content }}<e>{{ m.content | length }}", "cannot tell where"),
        ("<e>", "leaves replies out"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ m.content.__class__.__mro__ }}", "SecurityError"),
    ],
)
def test_a_reply_that_cannot_be_placed_is_an_error(reply, message):
    with pytest.raises(ValueError, match=message):
        tokenize_chat(as_json(talk("a", "hi")), tiny(each_turn(HEAD + reply, TURN)))


@pytest.mark.parametrize(
    "reply",
    [
        "«{{ m.content }}<e>»{{ m.content }}",
        "{{ raise_exception('No call') if not m.call and loop.length == 3 }}«{{ m.content }}<e>»",
    ],
)
def test_marks_are_the_remedy(reply):
    chat, template = talk("a", "hi", "b"), each_turn(HEAD + reply, TURN)
    chat[1]["call"] = True
    with pytest.raises(DataError, match=r"row 0 .*cannot tell where.*% generation %"):
        tokenize_chat(as_json(chat), tiny(template))
    marked = tiny(template, marks=True)
    assert replies(marked, tokenize_chat(as_json(chat), marked)) == [["hi<e>"]]


def test_ids_that_transformers_sanitizes_are_never_others():
    tokenizer = tiny(sanitize_control_tokens=True)
    source = tokenize_chat(as_json(talk("a", "b")), tokenizer)
    assert replies(tokenizer, source) == [["b<e>"]]
    with pytest.raises(DataError, match="spell special tokens"):
        tokenize_chat(as_json(talk("a<e>", "b")), tokenizer)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[]", "0 messages"),
        ("null", "no list of messages"),
        ("Hello", "not JSON"),
        ('[{"role": "model", "content": "a"}]', "the role 'model'"),
        ('[{"from": "bing", "value": "a"}]', "the role 'bing'"),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
        ('[{"role": "user", "content": [{"text": "a"}]}]', "list of parts"),
        ('{"role": "assistant", "content": "a"}', "one message"),
    ],
)
def test_a_bad_conversation_is_named(value, message):
    source = towerfeed.from_arrays({"messages": [json.dumps(talk("a", "b")), value]})
    with pytest.raises(DataError, match=f"row 1 .*{message}"):
        tokenize_chat(source, tiny())


def test_bad_arguments():
    for tokenizer in (made.byte_level(), made.wrapped(made.byte_level())):
        with pytest.raises(ValueError, match="no chat template"):
            tokenize_chat(as_json(talk("a")), tokenizer)
    with pytest.raises(ValueError, match=r"needs chat/role.*has messages:"):
        tokenize_chat(as_json(talk("a")), tiny(), "chat")


def test_truncation_cuts_both_outputs_and_warns_of_rows_without_labels():
    source, tokenizer = as_json(talk("a", "b" * 30), talk("a" * 30, "b"), talk("a", "b")), tiny()
    whole = tokenize_chat(source, tokenizer)
    with pytest.warns(UserWarning, match="1 of the 3 rows .* no label"):
        cut = tokenize_chat(source, tokenizer, max_length=25, too_long="truncate")
    for key in whole.schema:
        assert lists(cut, key) == [row[:25] for row in lists(whole, key)]
    assert len(tokenize_chat(source, tokenizer, max_length=25, too_long="drop")) == 1


def test_labels_are_padded_with_minus_100_also_in_preference_pairs(tmp_path):
    rows = [{"good": talk("a", "b" * n), "bad": talk("a", "c", "d", "e" * n)} for n in (1, 5)]
    (path := tmp_path / "pairs.json").write_text(json.dumps(rows))
    pairs = tokenize_chat(towerfeed.from_json(path), tokenizer := tiny(), ["good", "bad"])
    assert list(pairs.schema) == ["good_input_ids", "good_labels", "bad_input_ids", "bad_labels"]
    assert replies(tokenizer, pairs, "bad_labels") == [["c<e>", "e<e>"], ["c<e>", "eeeee<e>"]]
    single = tokenize_chat(towerfeed.from_json(path), tokenizer, "good")
    [packed] = lists(towerfeed.pack(single, 99), "labels")
    assert sum(label != -100 for label in packed) == 2 + 6
    assert pairs.schema["good_labels"].padding == -100


def test_a_changed_template_is_not_served_from_the_cache():
    source, tokenizer = as_json(talk("a", "hi")), tiny()
    assert replies(tokenizer, tokenize_chat(source, tokenizer)) == [["hi<e>"]]
    tokenizer.chat_template = tiny(TEMPLATES["rewrites"]).chat_template
    assert replies(tokenizer, tokenize_chat(source, tokenizer)) == [["Hii<e>"]]


def test_an_executors_process_gives_the_same_labels(tmp_path):
    chats = random_chats(6)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        source = tokenize_chat(as_json(*chats), tiny(), folder=tmp_path, executor=executor)
    assert_as_marked(source, tiny(marks=True), chats)


def rows_in(path):
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


def assert_says(source, key, chats):
    """`chats` are as the file has them."""
    right = [
        [
            f"{m.get('content', m.get('value'))}<e>"
            for m in chat
            if m.get("role", m.get("from")) in ("assistant", "gpt")
        ]
        for chat in chats
    ]
    assert replies(tiny(), source, key) == right


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("chatml.jsonl", "messages"),
        ("kto_en_demo.json", "messages"),
        ("dummy_conversation.json", "conversations"),
        ("hh_rlhf_tiny.json", "rejected"),
    ],
)
def test_real_files(shared, name, key):
    source = tokenize_chat(towerfeed.from_json(path := shared / "text" / name), tiny(), key)
    assert_says(source, "labels", [row[key] for row in rows_in(path)])


def test_the_remedy_for_real_pairs_of_single_replies_works(shared):
    path = shared / "text/dpo_en_demo.json"
    with pytest.raises(ValueError, match="one message") as raised:
        tokenize_chat(towerfeed.from_json(path), tiny(), ["chosen", "rejected"])
    names = {"from_json": towerfeed.from_json, "paths": path, "prompt": "conversations"}
    joined = eval(re.findall(r"from_json.*\)", str(raised.value))[0], names | {"json": json})
    chats = [[*row["conversations"], row["chosen"]] for row in rows_in(path)]
    assert_says(tokenize_chat(joined, tiny(), "chosen"), "labels", chats)


@pytest.mark.filterwarnings("ignore:.*takes no tools")
def test_the_remedy_for_real_typed_parts_works(shared):
    def joined(chat):
        return [m | {"content": "".join(part["value"] for part in m["content"])} for m in chat]

    path = shared / "text/reason_tool_use_demo_50.jsonl"
    with pytest.raises(DataError, match=r"row \d.*join each message's parts"):
        tokenize_chat(towerfeed.from_json(path), tiny())
    source = towerfeed.from_json(path, keys=["messages"])
    source = source.map(lambda row: {"messages": json.dumps(joined(json.loads(row["messages"])))})
    chats = [joined(row["messages"]) for row in rows_in(path)]
    assert_says(tokenize_chat(source, tiny()), "labels", chats)
