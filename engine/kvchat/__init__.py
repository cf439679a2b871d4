"""Multi-turn chat over ONNX Runtime GenAI, with KV-cache reuse and guided generation.

The names in `__init__.pyi` load on first use, so a command that needs no model starts at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
