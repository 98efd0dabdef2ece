"""A dataset that worker processes can import quickly."""

import os
import time


class Squares:
    """Row 3 may "raise", "die" or "hang"."""

    def __init__(self, fault=None):
        self.fault, self.parent = fault, os.getpid()

    def __len__(self):
        return 12

    def __getitem__(self, row):
        if row == 3 and os.getpid() != self.parent:
            if self.fault == "die":
                os._exit(7)
            if self.fault == "raise":
                raise KeyError("lost")
            time.sleep(60 * (self.fault == "hang"))
        return {"square": row * row, "pid": os.getpid()}
