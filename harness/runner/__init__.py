"""A runner is the process that runs a solution or a baseline. It never sees an expected value."""
