"""Trains with DistributedDataParallel. Run it again, on any number of ranks, and it resumes.

torchrun --nproc-per-node=2 examples/torch_ddp.py --data_dir=D --seed=1 --checkpoint_dir=run
"""

import os

import torch
import torch.distributed as distributed
from absl import flags
from torch import nn

import towerfeed
from towerfeed.flags import define_input_flags, feed_from_flags, program

EPOCHS = flags.DEFINE_integer("epochs", 2, "Epochs in all, over every restart.", 0)
FOLDER = flags.DEFINE_string("checkpoint_dir", "torch_ddp_run", "A folder that all ranks see.")
EVERY = flags.DEFINE_integer("save_every", 100, "Steps between checkpoints.", 1)


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise ValueError("Start this with torchrun. See --help.")
    gpus = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if gpus else "gloo")
    train, test = feed_from_flags("train"), feed_from_flags("test")
    first = next(test.numpy())
    torch.manual_seed(train.seed % 2**32)
    inputs, classes = first["images"][0].size, first["labels"].shape[1]
    model = nn.Sequential(nn.Flatten(), nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, classes))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.05, momentum=0.9)

    loader = train.torch(device, long=True)  # Each rank gets its own slice of the global batch.
    checkpoint = towerfeed.Checkpoint(FOLDER.value, train, [model, optimizer, loader])
    parallel = nn.parallel.DistributedDataParallel(model)
    for _ in range(loader.epoch, EPOCHS.value):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(batch["images"]), batch["labels"]).backward()
            optimizer.step()
            due = loader.step % EVERY.value == 0 or loader.step % len(loader) == 0
            if due and distributed.get_rank() == 0:
                checkpoint.save(step=loader.step)
    del parallel  # If it outlives the process group, PyTorch may deadlock in stopping gloo.

    counts = torch.zeros(2, dtype=torch.int64, device=device)
    with torch.inference_mode():
        for batch in test.torch(device):
            hit, real = model(batch["images"]).argmax(1) == batch["recons_label"], batch["mask"] > 0
            counts += torch.stack([(hit & real).sum(), real.sum()])
    distributed.all_reduce(counts)
    right, total = counts.tolist()
    if distributed.get_rank() == 0:
        print(f"step {loader.step}: test accuracy {right / total:.4f} on {total} examples")
    distributed.destroy_process_group()


if __name__ == "__main__":
    define_input_flags()
    program.run(main, __doc__)
