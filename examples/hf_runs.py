"""What the examples for Hugging Face's Trainer share."""

from pathlib import Path

import transformers


def tiny_model(words: int) -> transformers.PreTrainedModel:
    """A Llama with random weights, the same in every process."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def last_checkpoint(folder: str) -> str | None:
    """The latest that is whole. Trainer writes its state last, and may be killed before that."""
    whole = [file.parent for file in Path(folder).glob("checkpoint-*/trainer_state.json")]
    return max(map(str, whole), key=lambda path: int(path.rpartition("-")[2]), default=None)
