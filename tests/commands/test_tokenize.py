import json
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from absl import flags

import towerfeed
from tests import tokenizers_made as made
from towerfeed import __main__ as command
from towerfeed.inputs.caching.job import Job

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "hi"}]
ROWS = [{"id": n, "text": "hi" + " a" * n, "messages": CHAT, "url": "u" * 999} for n in range(3)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    template = "{% for m in messages %}{{ m.content }}<e>{% endfor %}"
    made.wrapped(made.byte_level(), eos_token="<e>", chat_template=template).save_pretrained("own")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet")

    def run(line):
        command.define_flags(values := flags.FlagValues())
        command.run(values, values(["towerfeed", "tokenize", *shlex.split(line)])[1:])
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("line", "counts", "part"),
    [
        ("a.jsonl", "3 rows with 9", "from_json('a.jsonl', keys=['text'])"),
        ("a.parquet --eos=false --keep=id", "3 rows with 6", "keys=['text', 'id']"),
        ("a.jsonl --eos=0 --folder=f", "3 rows with 9", "folder='f'"),
        ("a.jsonl --max_length=3 --too_long=drop", "2 rows with 5", "too_long='drop'"),
        ("a.jsonl --chat", "3 rows with 12", "tokenize_chat("),
        ("a.parquet --chat", "3 rows with 12", "from_parquet("),
    ],
)
def test_the_call_that_it_prints_finds_the_cache(run, monkeypatch, line, counts, part):
    summary, call = run(f"{line} --tokenizer=own")
    assert summary.startswith(f"{counts} tokens") and part in call
    monkeypatch.setattr(Job, "compute", None)
    assert len(eval(call, {"towerfeed": towerfeed})) == int(counts[0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("chat", [False, True])
def test_other_keys_and_spellings_give_the_same_cache_and_stream(run, monkeypatch, name, chat):
    monkeypatch.setattr("towerfeed.inputs.caching.pieces._FEWEST_PIECES", 1)
    monkeypatch.setattr("towerfeed.inputs.caching.pieces._PIECE_BYTES", 999)  # less than a url
    rows = ROWS * 3
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(table := pa.Table.from_pylist(rows), "a.parquet")
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write(table)
    Path("link").symlink_to(Path.cwd())
    run(f"{name} --tokenizer=own --chat={chat}")
    monkeypatch.setattr(Job, "compute", None)
    read = getattr(towerfeed, "from_" + name[2:].replace("jsonl", "json"))
    keys = ["messages"] if name == "a.jsonl" else ["messages/content", "messages/role"]
    keys = keys if chat else ["text"]
    sources = [read(name), read(f"link/own/../{name}", keys), read(Path(name), ["url", *keys])]
    sources += [] if chat else [read(name).select(["id", "text"])]
    call = towerfeed.tokenize_chat if chat else towerfeed.tokenize
    assert len({call(source, "own").stream_fingerprint for source in sources}) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jsonl", "needs a PATH and --tokenizer"),
        ("--tokenizer=own", "needs a PATH"),
        ("a.jsonl --tokenizer=own --eos=yes", "true, false or a token's id"),
        ("a.jsonl --tokenizer=own --eos=1 --chat", "takes no --eos"),
        ("a.jsonl --tokenizer=own --key=body", "body"),
    ],
)
def test_mistakes(run, line, message):
    with pytest.raises(ValueError, match=message):
        run(line)
