"""The functions that `poptorch` adds to PyTorch's, for use in a model."""

from .overlap import check_overlap as check_overlap
