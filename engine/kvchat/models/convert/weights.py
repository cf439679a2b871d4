"""A checkpoint's tensors by their roles, once each of them has been accounted for."""

from kvchat.core.errors import SetupError
from kvchat.models.convert.architecture import Architecture, Role
from kvchat.models.convert.balance import Projection
from kvchat.models.convert.checkpoint import EMBEDDING, HEAD, Checkpoint, Floats

_FINAL_NORM = "model.norm.weight"


class Weights:
    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        """Raises SetupError if a tensor is missing, is of another shape, or would go unused."""
        self.architecture = architecture
        # The tensor is what counts: a config often keeps the size from before tokens were added.
        self.vocabulary = checkpoint.shapes.get(EMBEDDING, (0,))[0]
        self._checkpoint = checkpoint
        self._head = EMBEDDING if architecture.tied and HEAD not in checkpoint else HEAD
        self._shapes = _shapes(architecture)
        self._check()

    def embedding(self) -> Floats:
        return self._checkpoint[EMBEDDING]

    def head(self) -> Projection:
        return Projection(self._checkpoint[self._head])

    def final_gain(self) -> Floats:
        return self._checkpoint[_FINAL_NORM] + self.architecture.gain_offset

    def gain(self, layer: int, role: Role) -> Floats:
        return self._part(layer, role, "weight") + self.architecture.gain_offset

    def projection(self, layer: int, role: Role) -> Projection:
        bias = self._part(layer, role, "bias") if role in self.architecture.biased else None
        return Projection(self._part(layer, role, "weight"), bias)

    def _part(self, layer: int, role: Role, kind: str) -> Floats:
        name, roles = next(item for item in self.architecture.tensors.items() if role in item[1])
        start = sum(self._shapes[earlier][0] for earlier in roles[: roles.index(role)])
        stacked = self._checkpoint[f"model.layers.{layer}.{name}.{kind}"]
        return stacked[start : start + self._shapes[role][0]]

    def _check(self) -> None:
        expected, present = self._expected(), self._checkpoint.shapes
        if unmerged := [name for name in present if ".lora_" in name]:
            raise SetupError(
                f"The checkpoint in {self._checkpoint.folder} has unmerged LoRA tensors, such as "
                f"{unmerged[0]}. Save the adapter alone and name its folder, or merge it with "
                "PEFT's merge_and_unload."
            )
        faults = [f"lacks the tensor {name}" for name in expected if name not in present]
        for name, shape in present.items():
            if name not in expected and "rotary_emb" not in name:
                faults.append(f"has a tensor that its config has no use for, {name}")
            elif shape != expected.get(name, shape):
                faults.append(f"has {name} as {shape}, where its config means {expected[name]}")
        if faults:
            more = f", and has {len(faults) - 1} more such faults" if faults[1:] else ""
            raise SetupError(
                f"The checkpoint in {self._checkpoint.folder} {faults[0]}{more}. It would write "
                "nonsense. Save the whole model again with save_pretrained, or mend its config."
            )

    def _expected(self) -> dict[str, tuple[int, ...]]:
        architecture = self.architecture
        table = (self.vocabulary, architecture.hidden)
        expected = {EMBEDDING: table, self._head: table, _FINAL_NORM: table[1:]}
        for name, roles in architecture.tensors.items():
            rows = sum(self._shapes[role][0] for role in roles)
            for layer in range(len(architecture.layers)):
                stem = f"model.layers.{layer}.{name}"
                expected[f"{stem}.weight"] = (rows, *self._shapes[roles[0]][1:])
                if roles[0] in architecture.biased:
                    expected[f"{stem}.bias"] = (rows,)
        return expected


def _shapes(architecture: Architecture) -> dict[Role, tuple[int, ...]]:
    hidden, inner, size = architecture.hidden, architecture.intermediate, architecture.head_size
    return {
        "attention_norm": (hidden,),
        "query": (architecture.heads * size, hidden),
        "key": (architecture.kv_heads * size, hidden),
        "value": (architecture.kv_heads * size, hidden),
        "query_norm": (size,),
        "key_norm": (size,),
        "output": (hidden, architecture.heads * size),
        "attention_output_norm": (hidden,),
        "mlp_norm": (hidden,),
        "gate": (inner, hidden),
        "up": (inner, hidden),
        "down": (hidden, inner),
        "mlp_output_norm": (hidden,),
    }
