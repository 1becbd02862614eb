"""How XLA's PJRT clients run on torch's memory."""
