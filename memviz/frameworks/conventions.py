"""What the readers agree on, so that one network gives like figures in each framework."""

NORMALIZATION_FLOPS = 4
"""For each element, which is summed, squared, shifted and scaled."""

DRAWS_RANDOM_NUMBERS = "draws random numbers"
"""A reason for `Operator.pinned`."""
