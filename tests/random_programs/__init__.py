"""Random programs, compiled and compared with eager. `python -m random_programs --help` runs a sweep."""
