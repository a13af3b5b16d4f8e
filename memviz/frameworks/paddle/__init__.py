"""Paddle: static programs after `minimize`, in the legacy form and in PIR."""
