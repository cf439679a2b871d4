"""The graphs that kvchat writes, and the inputs by which the runtime steers them."""

from typing import NamedTuple

PLAIN_GRAPH = "model.onnx"  # What OGA runs by itself.
CONTROLLED_GRAPH = "kvchat.onnx"  # It takes one sequence.
BATCHED_GRAPH = "batched.onnx"  # It takes several, and needs ONNX Runtime 1.32.
SATURATION_PROBE = "probe.onnx"  # Beside a graph with integer GEMMs; see graph/linear.py.
SATURATING = "saturating-"  # Begins the name of a graph's twin for a CPU that fails the probe.
REFERENCE = "reference.npy"  # Beside a model that the builder made, until it has been checked.
TRAITS = "traits.json"  # What Profile can't tell from the config, if kvchat wrote the decoder.


class Control(NamedTuple):
    """An array whose shape changes from pass to pass.

    OGA keeps an extra input's shape for a generator's life. So a control is two inputs: a flat
    buffer that begins with the array, and the array's shape.
    """

    name: str
    dtype: str
    rank: int

    @property
    def shape_name(self) -> str:
        return f"{self.name}.shape"


# The tokens of all sequences lie end to end, and each is a row of the pass.
IDS = Control("kvchat.ids", "int64", 2)  # [1, rows]
WANTED = Control("kvchat.wanted", "int64", 1)  # the rows that get logits
POSITIONS = Control("kvchat.positions", "int64", 2)  # [1, rows]
LOGITS = "kvchat.logits"  # [1, wanted, vocabulary]

# Only in the controlled graph.
MASK = Control("kvchat.mask", "int64", 2)  # [1, all positions]
ROPE_OFFSET = Control("kvchat.rope_offset", "int64", 1)  # [1]: where its side of the tables begins

# Only in the batched graph, whose attention takes each sequence's rows as the steps of its slot.
TO_SLOTS = Control("kvchat.to_slots", "int64", 3)  # [slots, steps, heads]: a head of some row
FROM_SLOTS = Control("kvchat.from_slots", "int64", 3)  # [1, rows, heads]: a head of some step
ROPE_ROWS = Control("kvchat.rope_rows", "int64", 2)  # [slots, steps]: a row of RoPE's tables
STEPS = Control("kvchat.steps", "int32", 1)  # [slots]: how many steps aren't padding
LAST = Control("kvchat.last", "int32", 1)  # [slots]: the last position, after those steps
LONGEST = Control("kvchat.longest", "int32", 1)  # [1]: the most positions in any slot
BIAS = Control("kvchat.bias", "float32", 4)  # [slots, 1, steps, positions], where FOLDED
FOLDED = "kvchat.folded"  # bool [1]: see runtime/oga/packing.py
IN_SLOTS = (ROPE_ROWS, TO_SLOTS, FROM_SLOTS, STEPS, LAST, LONGEST, BIAS)

# When COPY is set a pass computes nothing, and only moves the keys and values of one slot.
COPY = "kvchat.copy"  # bool [1]
SLOT = "kvchat.slot"  # int64 [1]
WRITE_SPAN = "kvchat.write_span"  # int64 [2]: the positions that take their KV from KV_IN
READ_SPAN = "kvchat.read_span"  # int64 [2]: the positions that KV_OUT returns
KV_IN = "kvchat.kv_in"  # [2 * layers, heads, any length, head size]
KV_OUT = "kvchat.kv_out"  # [2 * layers, heads, span, head size]

# Only where kvchat converted a model that reads images.
FEATURES = "kvchat.features"  # float [rows, hidden]: the embeddings of ids past the vocabulary
IMAGE_ENCODER = "image_encoder.onnx"
IMAGE_LAYOUT = "image_layout.json"
