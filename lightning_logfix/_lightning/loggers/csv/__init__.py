"""Keeps the rows of a `metrics.csv` through resumes, kills and full disks."""
