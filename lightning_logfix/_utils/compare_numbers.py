"""Compares two numbers, with room for rounding."""

import math


def is_close(first: float, second: float, relative: float, absolute: float = 0) -> bool:
    """Tell whether two numbers are equal within either tolerance. NaN equals NaN."""
    return math.isclose(first, second, rel_tol=relative, abs_tol=absolute) or (first != first and second != second)


def differs(first: float, second: float, scale: float = 0, tolerance: float = 1e-4) -> bool:
    """Tell whether two numbers differ by more than rounding in float32 explains, for values as large as `scale`."""
    return not is_close(first, second, tolerance, tolerance * max(scale, 0) + 1e-12)
