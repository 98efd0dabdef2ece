"""Pre-trains a tiny language model on a mixture of corpora, whose weights change late in the run.

torchrun --nproc-per-node=2 examples/hf_pretrain.py --weights=web=8,code=1,books=1 \\
    --late_weights=web=2,code=4,books=4 \\
    --corpus='web=cc/*.jsonl.zst' --corpus='code=stack/*.parquet' --corpus=books=books.jsonl

Run it again, on any number of ranks, and it resumes. With --change_mixture, the weights and the
corpora may then be others. No row is repeated or skipped.
"""

import torch
import transformers
from absl import flags
from hf_runs import last_checkpoint, tiny_model

import towerfeed
from towerfeed import hf
from towerfeed.flags import program

CORPORA = flags.DEFINE_multi_string(
    "corpus", None, "NAME=PATH of JSON Lines or Parquet with a `text`; once each.", required=True
)
WEIGHTS = flags.DEFINE_list("weights", None, "NAME=NUMBER,... for every corpus.", required=True)
LATE = flags.DEFINE_list("late_weights", None, "The same, for the last fifth of the steps.")
CHANGE = flags.DEFINE_bool("change_mixture", False, "Resume with other weights or corpora.")
TOKENIZER = flags.DEFINE_string("tokenizer", "openai-community/gpt2", "A name or folder.")
LENGTH = flags.DEFINE_integer("length", 256, "Tokens in a row.", 2)
BATCH = flags.DEFINE_integer("batch_size", 12, "Rows in a step, over all ranks.", 1)
STEPS = flags.DEFINE_integer("steps", 1000, "Steps in all, over every restart.", 1)
FOLDER = flags.DEFINE_string("checkpoint_dir", "hf_pretrain_run", "A folder that all ranks see.")
EVERY = flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", 1)


def named(pairs: list[str]) -> dict[str, str]:
    if bare := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"{bare[0]!r} has no name. Write NAME=VALUE; see --help.")
    return dict(pair.split("=", 1) for pair in pairs)


def packed(path: str, tokenizer: transformers.PreTrainedTokenizerBase) -> towerfeed.Source:
    """All ranks tokenise it together, and later runs find it in the cache."""
    read = towerfeed.from_parquet if path.endswith(".parquet") else towerfeed.from_json
    return towerfeed.pack(towerfeed.tokenize(read(path, keys=["text"]), tokenizer), LENGTH.value)


def main() -> None:
    args = transformers.TrainingArguments(
        FOLDER.value,
        max_steps=STEPS.value,
        learning_rate=3e-3,
        save_steps=EVERY.value,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER.value)
    corpora = {name: packed(path, tokenizer) for name, path in named(CORPORA.value).items()}
    late = (STEPS.value - STEPS.value // 5) * BATCH.value  # Positions count rows.
    schedule = {
        first: {name: float(number) for name, number in named(weights).items()}
        for first, weights in ((0, WEIGHTS.value), (late, LATE.value))
        if weights
    }
    feed = towerfeed.Feed(towerfeed.mix(corpora, schedule), BATCH.value, seed=1)

    allow = "mixture" if CHANGE.value else ()
    trainer = hf.Trainer(tiny_model(len(tokenizer)), args, train_dataset=feed, allow=allow)
    done = trainer.train(last_checkpoint(FOLDER.value))
    trainer.accelerator.print(f"step {done.global_step}: mean loss {done.training_loss:.4f}")
    trainer.end()


if __name__ == "__main__":
    program.run(main, __doc__)
