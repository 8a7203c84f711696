"""Everything that depends on the internals of Keras or TensorFlow: graph walks, frozen graphs, tracing and batching.

Private names are looked up when they are used, never on import, so the package still imports if one of them moves.
"""

import os


def _keras_backend() -> str:
    try:
        import keras  # noqa: PLC0415
    except ModuleNotFoundError as error:  # Keras imports the backend that it is set to, which may not be installed
        if error.name not in ("jax", "torch", "openvino"):
            raise
        return os.environ.get("KERAS_BACKEND") or error.name
    return keras.config.backend()


if (_name := _keras_backend()) != "tensorflow":
    raise ImportError(
        f"This package needs Keras's TensorFlow backend, and Keras is set to {_name!r}. Set KERAS_BACKEND=tensorflow "
        "before Keras is imported. A .keras file that was saved under another backend loads as it is.",
        name="keras_advdetect",
    )
