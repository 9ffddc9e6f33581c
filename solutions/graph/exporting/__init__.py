"""Writes a fused model to one of AOTInductor's packages, and loads that where there is no compiler."""
