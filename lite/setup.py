"""towerfeed-lite: the same package, with TensorFlow, Keras and TFDS as an extra.

The other files here are links, so all that is not changed below comes from towerfeed's setup.cfg.
"""

import configparser

from setuptools import setup

config = configparser.ConfigParser()
config.read("setup.cfg", encoding="utf-8")
extras = {name: text.split() for name, text in config["options.extras_require"].items()}
required, heavy = config["options"]["install_requires"].split(), extras["tensorflow"]

setup(
    name="towerfeed-lite",
    package_dir={"towerfeed": "towerfeed"},
    install_requires=[requirement for requirement in required if requirement not in heavy],
    extras_require=extras | {name: extras[name] + heavy for name in ("dev", "gpu")},
)
