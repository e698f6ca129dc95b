"""flash-linear-attention's forward interface to KDA and Gated DeltaNet."""

from . import modules  # noqa: F401
from .ops import *  # noqa: F403

__version__ = "0.6.2"
