"""Which of the recipe's wheels is under test."""

from importlib import metadata

IS_INFERENCE = "inference" in metadata.version("flash-attn").partition("+")[2]
REFUSAL = "built with the option `inference`, and does not support"
