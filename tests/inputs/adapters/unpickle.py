"""Prints the next steps of pickled feeds and loaders, and exits while they read ahead."""

import json
import pickle
import sys
from pathlib import Path

unused, feed, loader, evaluation = pickle.loads(Path(sys.argv[1]).read_bytes())
new_feed, new_loader = pickle.loads(unused)
running = [new_feed.jax(), iter(new_loader), feed.jax(), iter(loader)]
images = [next(steps)["image"].tolist() for steps in running]
print(json.dumps([*images, next(evaluation)["index"].tolist()]))
assert "tensorflow" not in sys.modules
