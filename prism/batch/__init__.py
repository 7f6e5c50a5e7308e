"""Answers a file of requests, here or on Ray. It uses only the public names of `prism`."""

from prism.batch.cluster import Recipe, run_on_ray
from prism.batch.files import Job
from prism.batch.runner import run_here

__all__ = ["Job", "Recipe", "run_here", "run_on_ray"]
