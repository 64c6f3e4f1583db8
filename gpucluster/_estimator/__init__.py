"""The path through a public call, parameter constraints and fitted state."""
