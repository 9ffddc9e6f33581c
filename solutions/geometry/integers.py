"""The integer arithmetic that every planner needs."""

INT32_LIMIT = 2**31 - 2**24  # It leaves room for the tiles that overhang a tensor.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def widest_vector(itemsize: int, *multiples: int) -> int:
    """Returns the most elements in an access of up to 16 bytes that divide every one of `multiples`."""
    return next(n for n in (8, 4, 2, 1) if n * itemsize <= 16 and all(value % n == 0 for value in multiples))


def round_up(a: int, unit: int) -> int:
    return ceil_div(a, unit) * unit


def even_share(total: int, most: int) -> int:
    """Returns the size of the pieces when `total` is cut evenly into as few as hold `most` each."""
    return ceil_div(total, ceil_div(total, most))
