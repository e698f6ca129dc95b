from ..flash_attn_interface import *  # noqa: F403
