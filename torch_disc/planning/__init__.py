"""The passes that decide where each op runs, and cut a graph into regions."""
