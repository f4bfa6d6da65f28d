"""Fits estimators to arrays: one data set, or many at once."""
