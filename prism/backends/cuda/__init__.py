"""Runs graphs on an NVIDIA GPU. Only `device.py` touches CuPy."""
