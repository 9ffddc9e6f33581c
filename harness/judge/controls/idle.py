"""A solution that does nothing, so that only its surroundings can fail."""

ModelNew = object
