"""Real runs, and how they compare with the prediction and with each other."""
