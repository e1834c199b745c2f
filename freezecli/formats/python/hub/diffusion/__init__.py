"""Pipelines and single components of diffusers. Only these files import that library."""
