"""A torch.compile backend that lowers to StableHLO."""
