"""A model by its config alone, without weights. Read `building.py` first."""
