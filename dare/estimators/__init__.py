"""Estimators: each turns n samples into a function. Pure: keys in, arrays out."""
