"""The explorer: `exploration` holds the logic, the rest only shows it."""
