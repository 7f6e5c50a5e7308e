"""Tensor types: how raw blocks of bytes stand for weights."""

from prism.formats.blocks import BlockFormat, ElementType, FloatFormat, Format
from prism.formats.catalog import BF16, F16, F32, FORMATS

__all__ = ["BF16", "F16", "F32", "FORMATS", "BlockFormat", "ElementType", "FloatFormat", "Format"]
