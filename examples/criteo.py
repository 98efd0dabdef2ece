"""Trains a click model on logs such as Criteo's, in stored order, and tests it on the last day.

python examples/criteo.py --data_dir=criteo --days=24

The folders day=0, day=1 and so on hold Parquet files with a label, the numbers I1 to I13, the
strings C1 to C26, and `history`, a list of ids. All but the label may have nulls.
"""

import itertools

import torch
from absl import flags

import towerfeed
from towerfeed import transforms as T
from towerfeed.flags import program

DATA_DIR = flags.DEFINE_string("data_dir", None, "The folder of the days.", required=True)
DAYS = flags.DEFINE_integer("days", 24, "How many days there are.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8192, "Rows a step.")
BUCKETS = 2**16


def feeds() -> tuple[towerfeed.Feed, towerfeed.Feed]:
    last, fill = DAYS.value - 1, {"I*": 0, "C*": "", "history": []}
    days = f"{DATA_DIR.value}/day={{0..{last}}}"  # By name, day=10 would come before day=2.
    logs = towerfeed.from_parquet(days, partitions=True, fill=fill)
    recipe = [
        T.Stack("I*", into="dense"),
        T.PadSequences(20, truncate="left"),
        T.Hash(["C*", "history"], BUCKETS, into="sparse"),
    ]
    early = logs.filter(lambda row: row["day"] < last, keys="day")
    train = towerfeed.Feed(early, BATCH_SIZE.value, seed=1, shuffle=False, recipe=recipe)
    return train, train.for_evaluation(logs.filter(lambda row: row["day"] == last, keys="day"))


class Model(torch.nn.Module):
    """Logistic regression. Each of the 26 strings has a table, and the list's 20 ids share one."""

    def __init__(self) -> None:
        super().__init__()
        self.dense = torch.nn.Linear(13, 1)
        self.tables = torch.nn.Parameter(torch.zeros(27, BUCKETS))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        weights = self.tables[torch.arange(46).clamp(max=26), batch["sparse"]]
        listed = weights[:, 26:] * batch["history_mask"]
        return self.dense(batch["dense"].asinh())[:, 0] + weights[:, :26].sum(1) + listed.sum(1)


def main() -> None:
    torch.manual_seed(1)
    (train, test), model = feeds(), Model()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05)
    for batch in itertools.islice(train.torch(), train.steps_per_epoch):
        optimizer.zero_grad()
        labels = batch["label"].float()
        torch.nn.functional.binary_cross_entropy_with_logits(model(batch), labels).backward()
        optimizer.step()
    right = rows = 0.0
    for batch in test.torch():
        right += (((model(batch) > 0) == batch["label"]) * batch["mask"]).sum().item()
        rows += batch["mask"].sum().item()
    print(f"test accuracy {right / rows:.4f} on {rows:.0f} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
