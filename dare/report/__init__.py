"""Plots, tables and paragraphs. They are made from rates and stored tables alone."""
