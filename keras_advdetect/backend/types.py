"""Type names for annotations. TensorFlow and Keras ship none of their own."""

from typing import Any

Tensor = Any
