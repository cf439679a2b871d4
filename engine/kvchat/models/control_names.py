"""The extra inputs and outputs of a controlled graph, which the runtime writes and reads."""

CONTROLLED_GRAPH = "kvchat.onnx"
SATURATION_PROBE = "probe.onnx"  # Beside a graph with integer GEMMs; see graph/linear.py.
SATURATING_CPU_GRAPH = "saturating.onnx"  # For a CPU that fails the probe.

TAIL = "kvchat.tail"  # int64 [1]: how many of the last positions get logits
TAIL_LOGITS = "kvchat.tail_logits"  # float [1, tail, vocabulary]

# When COPY is set a pass computes nothing, and only moves keys and values.
COPY = "kvchat.copy"  # bool [1]
WRITE_SPAN = "kvchat.write_span"  # int64 [2]: the positions that take their KV from KV_IN
READ_SPAN = "kvchat.read_span"  # int64 [2]: the positions that KV_OUT returns
KV_IN = "kvchat.kv_in"  # [2 * layers, heads, any length, head size]
KV_OUT = "kvchat.kv_out"  # [2 * layers, heads, span, head size]

# Only where kvchat converted a model that reads images.
FEATURES = "kvchat.features"  # float [rows, hidden]: the embeddings of ids past the vocabulary
IMAGE_ENCODER = "image_encoder.onnx"
IMAGE_LAYOUT = "image_layout.json"
