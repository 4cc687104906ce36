"""Compiles a PyTorch module, with its gradients and optimizer, into one static program."""

from ._core import __version__ as __version__
from .poptorch_core import Error as Error
from .poptorch_core import RecoverableError as RecoverableError
from .poptorch_core import UnrecoverableError as UnrecoverableError
