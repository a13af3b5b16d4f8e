"""From a graph and a plan to a schedule, lifetimes and the bytes that the framework reserves."""
