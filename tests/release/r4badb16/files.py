"""The inputs of the recorded cases. No value depends on a random generator or on an encoder.

Changing a value here breaks the recording. New cases belong to a new release's recording.
"""

import functools
import gzip
import os

import numpy as np

from tests import builders
from tests.builders import save
from tests.release.recordings import folder_of, labelled, noise

RECORDING = folder_of("4badb16")
WORDS = ["the", "The", "cat", "sat", "caf\xe9", "#", "on", "mat"]


def netpbm(pixels):
    height, width, *colour = pixels.shape
    return b"P%d %d %d 255\n" % (6 if colour else 5, width, height) + pixels.tobytes()


def _made_once(make):
    """A property: the folder that `make(self, folder)` fills."""

    @functools.cached_property
    def folder(self):
        path = self.root / make.__name__
        path.mkdir()
        make(self, path)
        return path

    return folder


class Files:
    """Folders of other tools' files under `root`, each written when it is first asked for."""

    def __init__(self, root, recording=RECORDING):
        self.root, self.recording = root, recording

    @property
    def jpeg(self):
        return (self.recording / "photo.jpg").read_bytes()

    @_made_once
    def mnist(self, folder):
        for stem, count in (("train", 60), ("t10k", 23)):
            images, labels = labelled(stem, count, (28, 28))
            save(folder / f"{stem}-images-idx3-ubyte.gz", gzip.compress(builders.idx(images), 1))
            save(folder / f"{stem}-labels-idx1-ubyte", builders.idx(labels))

    @_made_once
    def norb(self, folder):
        for split, count in (("train", 36), ("test", 18)):
            images, labels = labelled(split, count, (2, 96, 96), 5)
            n = np.arange(count, dtype=np.int32)
            meta = np.stack([n % 10, n % 9, n % 18 * 2, n % 6], 1)
            for kind, array in (("dat", images), ("cat", labels.astype("i4")), ("info", meta)):
                name = f"{builders.NORB_STEMS[split]}-{kind}.mat"
                save(folder / name, builders.norb_matrix(array))

    @_made_once
    def cifar10(self, folder):
        for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
            save(folder / f"{name}.bin", builders.cifar_binary(*labelled(name, 9, (3, 32, 32))))

    @_made_once
    def affnist(self, folder):
        for stem in ("training", "validation", "test"):
            for number in (1, 2, 3):
                name = f"{stem}_batches/{number}.mat"
                builders.affnist_file(folder / name, *labelled(name, 10 + number, (40, 40)))

    @_made_once
    def arrays(self, folder):
        np.save(folder / "x.npy", noise("mapped", 9000, 3))
        with open(folder / "huge.bin", "wb") as file:  # All holes, but for each row's start.
            for row in range(2100):
                file.seek(row << 20)
                file.write(b"%d" % row)
            file.truncate(2100 << 20)

    @_made_once
    def images(self, folder):
        for at, name in enumerate(["2", "10", "Zebra", "ant", "ant/deep", "ant"]):
            save(folder / name / f"{at}.png", builders.png(noise(name, 5 + at, 9, 3)))
            save(folder / name / f"{at}.PPM", netpbm(noise(name, 6, 8, 3)))
            save(folder / name / f"grey {at}.pgm", netpbm(noise(name, 13, 4)))
        save(folder / "ant/alpha.png", builders.png(noise("alpha", 6, 8, 4)))
        save(folder / "ant/deep.png", builders.png(noise("deep", 6, 16).view("<u2")))
        save(folder / "2/photo.jpg", self.jpeg)
        for ignored in ("2/.hidden.png", "2/notes.txt", "2/a.jpe", "2/a.pnm", "2/Thumbs.db"):
            save(folder / ignored, self.jpeg)

    @_made_once
    def many_images(self, folder):
        for label in range(3):
            first = save(folder / f"{label}/0.pgm", netpbm(noise(str(label), 1024, 1024)))
            for number in range(1, 700):
                os.link(first, first.with_name(f"{number}.pgm"))

    @_made_once
    def nnef(self, folder):
        builders.nnef_file(folder / "0.dat", noise("nnef 0", 20, 3, 4, 5) / np.float32(4))
        builders.nnef_file(folder / "1.dat", noise("nnef 1", 13, 3, 4, 5) / np.float32(4))
        builders.nnef_file(folder / "label.dat", noise("nnef", 33).astype(np.int32))
        builders.nnef_file(folder / "bits.dat", noise("bits", 33, 3) > 127)

    @_made_once
    def lmdb(self, folder):
        images, labels = labelled("lmdb", 30, (3, 5, 6))
        pictures = [*(builders.png(x.transpose(1, 2, 0)) for x in images[1:]), self.jpeg]
        kinds = {"raw": images, "float": images / np.float32(8), "encoded": pictures}
        for kind, stored in kinds.items():
            builders.database(folder / kind, map(builders.datum, stored, labels))
        builders.database(folder / "long", map(builders.datum, *labelled("l", 9000, (1, 2, 2))))

    @_made_once
    def tfds(self, folder):
        def features(kinds):
            return {
                "image": kinds.Image(shape=(6, 8, 3)),
                "grey": kinds.Image(shape=(6, 8, 1)),
                "label": kinds.ClassLabel(num_classes=7),
                "name": kinds.Text(),
                "box": {"corner": kinds.Tensor(shape=(2,), dtype=np.float32), "odd": np.bool_},
            }

        rows = [
            {
                "image": noise(f"tfds {n}", 6, 8, 3),
                "grey": noise(f"grey {n}", 6, 8, 1),
                "label": n % 7,
                "name": "\xe9" * (n % 5),
                "box": {"corner": [n, 0.5], "odd": bool(n % 2)},
            }
            for n in range(25)
        ]
        builders.tfds_folder(folder / "things/1.0.0", "things", features, [rows[:9], rows[9:]])

    @_made_once
    def text(self, folder):
        def pairs(n):
            values = noise(f"row {n}", 12).tolist()
            return " ".join(f"{i}:{v / 10}" for i, v in enumerate(values, 1) if v % 3 == 0)

        def write(name, lines):
            content = "".join(f"{line}\n" for line in lines).encode()
            save(folder / name, gzip.compress(content) if name.endswith(".gz") else content)

        write("plain.svm", (f"{(-1, 1, 0.1, 2**24, 3.14159)[n % 5]} {pairs(n)}" for n in range(37)))
        write("more.svm.gz", (f"{n} {pairs(-n)} # note" for n in range(9)))
        write("long.svm", (f"{n % 2} {n % 12 + 1}:{n}" for n in range(9000)))
        write("ranked.svm", (f"{n % 3} qid:{n // 4} {pairs(n)}" for n in range(30)))
        write("multi.svm", (f"{('0,3', '2', '', '1,2,4')[n % 4]} {pairs(n)}" for n in range(30)))
        numbers = (" ".join(str(x / 10) for x in noise(word, 3).tolist()) for word in WORDS)
        write("vectors.txt", map(" ".join, zip(WORDS, numbers, strict=True)))
        tokens = [*WORDS, "unknown", "cafe\u0301"]
        draws = noise("tokens", 70).tolist()
        write("tokens.tsv", (f"{tokens[x % 10]}\t{'OAB'[x % 3]}" * bool(x % 11) for x in draws))
