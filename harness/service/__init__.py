"""Grades for trainers and agents: a grader that stays up, its HTTP service, and rewards."""
