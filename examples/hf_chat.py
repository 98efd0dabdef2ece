"""Fine-tunes a language model on the assistant's turns of chats. Run it again, and it resumes.

python examples/hf_chat.py --chats=chats.jsonl --model=HuggingFaceTB/SmolLM2-135M-Instruct
torchrun --nproc-per-node=2 examples/hf_chat.py --chats=sharegpt.json --key=conversations --pack
"""

import torch
import transformers
from absl import flags
from hf_runs import last_checkpoint, tiny_model

import towerfeed
from towerfeed import hf
from towerfeed.flags import program
from towerfeed.transforms import PadSequences

CHATS = flags.DEFINE_string("chats", None, "JSON or JSON Lines: a path or pattern.", required=True)
KEY = flags.DEFINE_string("key", "messages", "The key of each chat's list of messages.")
MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or folder.")
TINY = flags.DEFINE_bool("tiny", False, "Take only its tokenizer, and train a tiny random model.")
PACK = flags.DEFINE_bool("pack", False, "Fill each row with whole chats, instead of padding one.")
LENGTH = flags.DEFINE_integer("length", 1024, "Tokens in a row. Longer chats are left out.", 2)
BATCH = flags.DEFINE_integer("batch_size", 8, "Rows in a micro-step, over all ranks.", 1)
ACCUMULATE = flags.DEFINE_integer("accumulate", 1, "Micro-steps in an update.", 1)
EPOCHS = flags.DEFINE_integer("epochs", 1, "Epochs in all, over every restart.", 1)
RATE = flags.DEFINE_float("learning_rate", 1e-4, "AdamW's, at the start.", 0)
FOLDER = flags.DEFINE_string("checkpoint_dir", "hf_chat_run", "A folder that all ranks see.")


def main() -> None:
    args = transformers.TrainingArguments(
        FOLDER.value,
        num_train_epochs=EPOCHS.value,
        gradient_accumulation_steps=ACCUMULATE.value,
        learning_rate=RATE.value,
        save_steps=100,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    chats = towerfeed.from_json(CHATS.value)
    chats = towerfeed.tokenize_chat(
        chats, tokenizer, KEY.value, max_length=LENGTH.value, too_long="drop"
    )
    rows = towerfeed.split(chats, 0.1)
    if PACK.value:
        seen, held_out = (towerfeed.pack(part, LENGTH.value, whole=True) for part in rows)
        train = towerfeed.Feed(seen, BATCH.value, seed=1)
    else:
        seen, held_out = rows
        train = towerfeed.Feed(seen, BATCH.value, seed=1, recipe=PadSequences())

    if TINY.value:
        model = tiny_model(len(tokenizer))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL.value)
    test = train.for_evaluation(held_out)
    trainer = hf.Trainer(model, args, hf.causal_lm, train, test, processing_class=tokenizer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(last_checkpoint(FOLDER.value))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"loss on {len(rows[1])} held-out chats: {before:.4f} -> {after:.4f}")
    trainer.end()


if __name__ == "__main__":
    program.run(main, __doc__)
