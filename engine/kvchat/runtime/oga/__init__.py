"""ONNX Runtime GenAI. No other folder imports it."""
