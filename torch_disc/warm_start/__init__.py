"""Lets a new process skip AOTAutograd (`traces`) and lowering (`programs`), and not only the compiler."""
