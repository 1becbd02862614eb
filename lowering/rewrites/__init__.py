"""Changes to a whole graph that keep its results and make it faster."""
