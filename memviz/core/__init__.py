"""The vocabulary of the package: graphs, plans, workloads, units and saved files."""
