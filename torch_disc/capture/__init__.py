"""From Dynamo's graph to ours: functional ATen graphs, forward and backward."""
