from tests import support

PROGRAM = """
import sys, numpy as np, towerfeed
from towerfeed.inputs.native import jit
from towerfeed.inputs.sources.packing.warming import compile_packing

documents = [np.arange(2000 + n, dtype=np.int32) for n in range(600)]
cached = towerfeed.from_arrays({"input_ids": documents}).cache(sys.argv[1])
compile_packing()
built, build = [], jit.Compiled.__init__
jit.Compiled.__init__ = lambda *given, **more: built.append(given[1]) or build(*given, **more)
packed = towerfeed.pack(cached, 2048)
batch = next(iter(towerfeed.Feed(packed, 8, seed=1)))
print(batch["input_ids"].shape, [body.args for body in built if "_runs_kernel" not in str(body)])
"""


def test_a_first_batch_from_a_cache_then_compiles_at_most_its_copying(tmp_path):
    assert support.python("-c", PROGRAM, tmp_path)[0] == "(8, 2048) []\n"
