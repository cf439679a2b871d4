"""The ONNX graphs that kvchat writes: its own decoder, and the controls around any decoder."""
