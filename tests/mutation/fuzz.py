"""Fuzzes the executable reader with atheris: `python -m tests.mutation.fuzz -max_total_time=600`"""

import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["relaxvm.vm", "relaxvm.file_kinds"]):
    import relaxvm

from tests.mutation import mutate
from tests.mutation.trials import RELEASED, look_into


def change(data, largest, seed):
    """Mostly inside the manifest and with the checksum mended, or nothing would get past it."""
    draw = random.Random(seed)
    with suppress(Exception):  # the sample is past mending
        if draw.random() < 0.6:
            return mutate.manifest_of(draw, data)[:largest]
        if draw.random() < 0.7:
            return mutate.with_manifest(data, lambda text: atheris.Mutate(text, len(text) + 16))[:largest]
    return atheris.Mutate(data, largest)


def read(data):
    sample.write_bytes(data)
    with suppress(relaxvm.Error):
        look_into(relaxvm.load(sample))


with tempfile.TemporaryDirectory() as folder:
    corpus, sample = Path(folder, "corpus"), Path(folder, "sample")
    corpus.mkdir()
    for released in RELEASED.glob("*.rvm"):
        (corpus / released.name).write_bytes(released.read_bytes())
        relaxvm.load(released).save(corpus / f"resaved-{released.name}")
    atheris.Setup([*sys.argv, "-timeout=10", "-rss_limit_mb=2048", str(corpus)], read, custom_mutator=change)
    atheris.Fuzz()
