"""The public functions and modules, and their operators: arguments, registration and autograd."""
