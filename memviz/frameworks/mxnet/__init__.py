"""MXNet: Symbols, Gluon blocks and symbol files, read from MXNet's own executor."""
