"""Choosing what to recompute. Every strategy only chooses; the one simulation scores them all."""
