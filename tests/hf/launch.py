"""Runs torchrun as the loader's tests do, in forks of a process that has imported transformers."""

import runpy

import transformers

import towerfeed.hf.trainer  # noqa: F401
from tests.support import ROOT

if __name__ == "__main__":
    for name in ("LlamaForCausalLM", "GPT2LMHeadModel", "BertModel", "AutoTokenizer"):
        getattr(transformers, name)
    runpy.run_path(str(ROOT / "tests/inputs/adapters/torch/launch.py"), run_name="__main__")
