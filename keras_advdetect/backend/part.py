"""The container for the named parts of a guard."""

import keras


@keras.saving.register_keras_serializable("keras_advdetect")
class Part(keras.Model):
    """A functional model. Keras would save a plain one under the name of a private module, which may move."""
