"""Reads snapshot files as someone with access to the disk could."""

import numpy as np

from kvchat.core.files import home


def stored_text(vocabulary):
    texts = []
    for file in home("snapshots").rglob("*.kv"):
        data = file.read_bytes()
        count = int.from_bytes(data[24:28], "little")
        texts.append(vocabulary.decode(np.frombuffer(data, "<i8", count, 28).tolist()))
    return "\n".join(texts)
