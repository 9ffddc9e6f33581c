"""The judge's process draws inputs, computes expected values and gives verdicts. It never imports a solution."""
