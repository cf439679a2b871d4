"""SmolVLM as two graphs: an image encoder, and a text decoder that reads its rows from a table."""

import json
from pathlib import Path

import onnx_ir as ir

from kvchat.core.errors import SetupError
from kvchat.core.files import read_json
from kvchat.models import control_names as names
from kvchat.models.convert.checkpoint import Checkpoint
from kvchat.models.convert.graph.decoder import DecoderWriter
from kvchat.models.convert.graph.image_encoder import EncoderWriter
from kvchat.models.convert.graph.writer import declare

FAMILY = "idefics3"


class TableDecoderWriter(DecoderWriter):
    def _embed(self, ids: ir.Value) -> ir.Value:
        writer, size = self._writer, self._weights.vocabulary
        table = self._input(
            declare(names.FEATURES, ir.DataType.FLOAT, ["rows", self._shape.hidden])
        )
        words = super()._embed(writer.op("Min", ids, writer.constant(size - 1)))
        rows = writer.op("Max", writer.op("Sub", ids, writer.constant(size)), writer.constant(0))
        is_word = writer.op(
            "Unsqueeze", writer.op("Less", ids, writer.constant(size)), writer.constant([-1])
        )
        return writer.op("Where", is_word, words, writer.op("Gather", table, rows))


def write_encoder(checkpoint: Checkpoint, folder: Path) -> None:
    """The encoder, and how an image is prepared for it."""
    scaling = read_json(checkpoint.folder / "preprocessor_config.json")
    try:
        with (folder / "image_encoder.bin").open("wb") as weights:
            writer = EncoderWriter(checkpoint, weights)
            ir.save(writer.write(), folder / names.IMAGE_ENCODER)
        mean, deviation = scaling["image_mean"], scaling["image_std"]
    except KeyError as key:
        raise SetupError(f"The model in {checkpoint.folder} lacks {key}. Get it again.") from None
    layout = {
        "rows": writer.rows,
        "longest_edge": scaling.get("size", {}).get("longest_edge", writer.side),
        "side": writer.side,
        "mean": mean,
        "deviation": deviation,
    }
    (folder / names.IMAGE_LAYOUT).write_text(json.dumps(layout), encoding="utf-8")
