"""Which ops reach the rules, and how an FX graph of them becomes a Graph."""
