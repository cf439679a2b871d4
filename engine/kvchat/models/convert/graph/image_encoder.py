"""Writes SmolVLM's SigLIP tower and its connector as an ONNX graph, in float32."""

from typing import BinaryIO

import onnx_ir as ir

from kvchat.models.convert.balance import Projection
from kvchat.models.convert.checkpoint import Checkpoint
from kvchat.models.convert.graph.linear import Float32
from kvchat.models.convert.graph.writer import CONTRIB, GraphWriter, declare

_TOWER = "model.vision_model"


class EncoderWriter:
    def __init__(self, checkpoint: Checkpoint, weights: BinaryIO) -> None:
        self._checkpoint = checkpoint
        self._config = checkpoint.config["vision_config"]
        self._graph = ir.Graph([], [], nodes=[], name="encoder", opset_imports={"": 21, CONTRIB: 1})
        self._writer = GraphWriter(self._graph, weights)
        self._patch = checkpoint.shapes[f"{_TOWER}.embeddings.patch_embedding.weight"][-1]
        self._group = checkpoint.config["scale_factor"]
        self.side: int = self._config["image_size"]
        self._groups = self.side // self._patch // self._group
        self.rows: int = self._groups**2
        """How many positions an image takes in the decoder."""

    def write(self) -> ir.Model:
        """From normalised pixels to [images, rows, the decoder's width]."""
        pixels = declare("pixel_values", ir.DataType.FLOAT, ["images", 3, self.side, self.side])
        stream = self._embed(pixels)
        for index in range(sum("layer_norm1.weight" in name for name in self._checkpoint.shapes)):
            layer = f"{_TOWER}.encoder.layers.{index}"
            stream = self._writer.op("Add", stream, self._attend(stream, layer))
            stream = self._writer.op("Add", stream, self._mlp(stream, layer))
        features = self._connect(self._norm(stream, f"{_TOWER}.post_layernorm"))
        features.name, features.dtype = "image_features", ir.DataType.FLOAT
        self._graph.inputs.append(pixels)
        self._graph.outputs.append(features)
        return ir.Model(self._graph, ir_version=10, producer_name="kvchat")

    def _embed(self, pixels: ir.Value) -> ir.Value:
        writer, name = self._writer, f"{_TOWER}.embeddings"
        kernel = self._weights(f"{name}.patch_embedding")
        grid = writer.op("Conv", pixels, *kernel, strides=[self._patch] * 2)
        flat = writer.op("Reshape", grid, writer.constant([0, 0, -1]))
        positions = writer.weight(self._checkpoint[f"{name}.position_embedding.weight"])
        return writer.op("Add", writer.op("Transpose", flat, perm=[0, 2, 1]), positions)

    def _attend(self, stream: ir.Value, layer: str) -> ir.Value:
        rows = self._norm(stream, f"{layer}.layer_norm1")
        parts = (self._linear(rows, f"{layer}.self_attn.{part}_proj") for part in "qkv")
        heads = self._config.get("num_attention_heads", 16)
        attended = self._writer.op(f"{CONTRIB}.MultiHeadAttention", *parts, num_heads=heads)
        return self._linear(attended, f"{layer}.self_attn.out_proj")

    def _mlp(self, stream: ir.Value, layer: str) -> ir.Value:
        hidden = self._linear(self._norm(stream, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1")
        return self._linear(self._writer.op(f"{CONTRIB}.FastGelu", hidden), f"{layer}.mlp.fc2")

    def _connect(self, patches: ir.Value) -> ir.Value:
        """Each square group of patches, side by side, becomes one row."""
        writer, groups, group = self._writer, self._groups, self._group
        grid = writer.op("Reshape", patches, writer.constant([0, groups, group, groups, -1]))
        squares = writer.op("Transpose", grid, perm=[0, 1, 3, 2, 4])
        rows = writer.op("Reshape", squares, writer.constant([0, self.rows, -1]))
        return self._linear(rows, "model.connector.modality_projection.proj")

    def _linear(self, rows: ir.Value, name: str) -> ir.Value:
        layer = Projection(self._checkpoint[f"{name}.weight"], self._checkpoint.get(f"{name}.bias"))
        return Float32(self._writer).apply(rows, layer)[0]

    def _norm(self, rows: ir.Value, name: str) -> ir.Value:
        epsilon = float(self._config.get("layer_norm_eps", 1e-6))
        return self._writer.op("LayerNormalization", rows, *self._weights(name), epsilon=epsilon)

    def _weights(self, name: str) -> list[ir.Value]:
        return [
            self._writer.weight(self._checkpoint[f"{name}.{part}"]) for part in ("weight", "bias")
        ]
