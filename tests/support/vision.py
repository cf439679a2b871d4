"""Test pictures, and the real SmolVLM dressed as a ready model of the class that runs Gemma-3.

That class gives an image 256 positions and spells it in Gemma's tokens. SmolVLM has 64, so each
feature row is repeated four times, and its tokens are renamed to read four of Gemma's as one.
"""

import json
import os

import numpy as np
import onnx_ir as ir
import PIL.Image
import PIL.ImageDraw

from kvchat.models import control_names as names, source
from kvchat.models.convert import families
from kvchat.models.convert.checkpoint import Checkpoint
from kvchat.models.convert.graph.decoder import DecoderWriter
from kvchat.models.convert.graph.writer import GraphWriter, declare
from kvchat.models.convert.weights import Weights

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_ID = 49190

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_RENAMED = {
    "<global-img>": "\n\n<start_of_image>",
    "<image>": "<image_soft_token>" * 4,
    "<fake_token_around_image>": "<end_of_image>\n\n",
}
_STEPS = {
    "DecodeImage": {"color_space": "RGB"},
    "Resize": {"interpolation": "LANCZOS", "width": 512, "height": 512, "keep_aspect_ratio": 0},
    "Rescale": {},
    "Normalize": {"mean": [0.5] * 3, "std": [0.5] * 3},
    "Permute3D": {"dims": [2, 0, 1]},
}


def square(colour):
    picture = PIL.Image.new("RGB", (512, 512), "white")
    picture.paste(colour, (96, 96, 416, 416))
    return picture


def word(text):
    picture = PIL.Image.new("RGB", (512, 512), "white")
    PIL.ImageDraw.Draw(picture).text((256, 256), text, "black", anchor="mm", font_size=110)
    return picture


def checkpoint_folder():
    return source.download(VLM, lambda progress: None)


def as_gemma3(converted, folder):
    """`converted` is kvchat's own conversion, which lends its encoder and its config."""
    text = Checkpoint(checkpoint_folder()).text_model()
    with (folder / "weights.bin").open("wb") as weights:
        writer = _EmbeddedDecoder(Weights(text, families.describe(text.config)), "fp32", weights)
        ir.save(writer.write(lambda *_: None), folder / "text.onnx")
        ir.save(_embedding(text, weights), folder / "embedding.onnx")
    os.link(converted / "image_encoder.bin", folder / "image_encoder.bin")
    ir.save(_repeating(ir.load(converted / names.IMAGE_ENCODER)), folder / "vision.onnx")

    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        content = (converted / name).read_text(encoding="utf-8")
        content = content.replace("'<image>'", r"'<end_of_image>\\n\\n<start_of_image>'")
        for old, new in _RENAMED.items():
            content = content.replace(json.dumps(old), json.dumps(new))
        (folder / name).write_text(content, encoding="utf-8")
    steps = [{"operation": {"name": k, "type": k, "attrs": v}} for k, v in _STEPS.items()]
    _write(folder / "processor_config.json", {"processor": {"name": "p", "transforms": steps}})
    config = json.loads((converted / "genai_config.json").read_bytes())
    config["model"]["decoder"]["filename"] = "text.onnx"
    config["model"] |= {
        "type": "gemma3",
        "eos_token_id": 49279,
        "embedding": {"filename": "embedding.onnx"},
        "vision": {"filename": "vision.onnx", "config_filename": "processor_config.json"},
    }
    _write(folder / "genai_config.json", config)
    return folder


def _write(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


class _EmbeddedDecoder(DecoderWriter):
    """Takes embeddings, as the builder's decoders do."""

    def _input(self, value):
        if value.name == "input_ids":
            value = declare("inputs_embeds", _FLOAT, ["batch", "positions", self._shape.hidden])
        return super()._input(value)

    def _embed(self, embeddings):
        return embeddings


def _embedding(text, weights):
    table = text["model.embed_tokens.weight"]
    ids = declare("input_ids", _INT64, ["batch", "positions"])
    features = declare("image_features", _FLOAT, None)
    graph = ir.Graph([ids, features], [], nodes=[], name="embedding", opset_imports={"": 21})
    writer = GraphWriter(graph, weights)
    places = writer.op(
        "Transpose", writer.op("NonZero", writer.op("Equal", ids, writer.constant(IMAGE_ID)))
    )
    rows = writer.op("Reshape", features, writer.constant([-1, table.shape[1]]))
    rows = writer.op("Slice", rows, *(writer.constant([n]) for n in (0, 2**31, 0, 4)))
    embeddings = writer.op(
        "ScatterND", writer.op("Gather", writer.weight(table), ids), places, rows
    )
    _output(graph, embeddings, "inputs_embeds", ["batch", "positions", table.shape[1]])
    return ir.Model(graph, ir_version=10)


def _repeating(encoder):
    graph = encoder.graph
    features = graph.outputs.pop()
    features.name, graph.name = "rows", "repeating"
    writer = GraphWriter(graph)
    repeated = writer.op("Gather", features, writer.constant(np.arange(256) // 4), axis=1)
    _output(graph, repeated, "image_features", ["images", 256, 576])
    return encoder


def _output(graph, value, name, shape):
    value.name, value.type, value.shape = name, ir.TensorType(_FLOAT), ir.Shape(shape)
    graph.outputs.append(value)
