"""Tiny models and data, and losses computed one row at a time."""

import numpy as np
import torch
import transformers

import towerfeed

WORDS = 50
_SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_KINDS = {
    "llama": ("LlamaForCausalLM", {"intermediate_size": 16}),
    "gpt2": ("GPT2LMHeadModel", {"n_positions": 64}),
    "bloom": ("BloomForCausalLM", {}),
    "classifier": ("BertForSequenceClassification", {"intermediate_size": 16, "num_labels": 3}),
    "tagger": ("BertForTokenClassification", {"intermediate_size": 16, "num_labels": WORDS}),
}


def model(kind="llama", attention="eager", dropout=0.0, **options):
    """Its weights are large, so that what a token sees makes a difference."""
    name, own = _KINDS[kind]
    made = getattr(transformers, name)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    config = made.config_class(**_SIZES | own | tokens | options, attn_implementation=attention)
    for key, value in config.to_dict().items():
        if key.endswith(("dropout", "pdrop", "dropout_prob")) and value is not None:
            setattr(config, key, dropout)
    torch.manual_seed(0)
    return made(config).eval()


def documents(count=37, seed=0):
    """Tokens, and labels that leave out about half of them, and all of the fourth document's."""
    random = np.random.default_rng(seed)
    ids = [random.integers(0, WORDS, random.integers(1, 13), np.int32) for _ in range(count)]
    labels = [np.where(random.random(len(row)) < 0.5, row, np.int32(-100)) for row in ids]
    labels[3][:] = -100
    return ids, labels


def ragged(rows):
    return towerfeed.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


def chats(count=37, seed=0):
    ids, labels = documents(count, seed)
    return towerfeed.from_arrays({"input_ids": ragged(ids), "labels": ragged(labels)})


def reviews(count=37):
    ids, _ = documents(count)
    return towerfeed.from_arrays({"input_ids": ragged(ids), "label": np.arange(count) % 3})


def logits_of(model, ids):
    return model(input_ids=torch.tensor(np.array([ids], np.int64))).logits[0]


def one_by_one(model, ids, labels, shift=1):
    """The mean loss over all counted labels, from each document alone."""
    logits = torch.cat([logits_of(model, row)[: len(row) - shift] for row in ids])
    wanted = torch.tensor(np.concatenate([row[shift:] for row in labels])).long()
    return torch.nn.functional.cross_entropy(logits, wanted)


def class_loss(model, ids, classes):
    logits = torch.stack([logits_of(model, row) for row in ids])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(classes))


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).numpy()


def arguments(folder, **options):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "logging_steps": 1}
    usual |= {"logging_nan_inf_filter": False, "ddp_find_unused_parameters": False}
    return transformers.TrainingArguments(str(folder), **usual | options)


def _unless_broken(row, _):
    if row["broken"]:
        raise ValueError("broken")
    return row


def with_broken_rows(source, broken, batch_size, **options):
    """A padded feed in stored order, in which these rows are masked."""
    columns = source.read(np.arange(len(source)))
    marked = towerfeed.from_arrays(columns | {"broken": np.isin(np.arange(len(source)), broken)})
    steps = towerfeed.transforms
    recipe = [steps.MapRows(_unless_broken), steps.PadSequences()]
    return towerfeed.Feed(marked, batch_size, seed=1, recipe=recipe, on_error="mask", **options)
