"""Hashes, isolates, compiles and ships the functions and classes that users write."""
