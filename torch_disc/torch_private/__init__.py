"""Every private PyTorch name that torch-disc uses. A new torch release touches this folder alone."""
