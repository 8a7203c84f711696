"""Each private name of Keras and TensorFlow that `backend` uses, on tiny models.

`make test` runs this on the newest versions, and `make test-tfx` on the oldest that the package declares.
"""

import gc
import importlib
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_advdetect as kad
from keras_advdetect.backend import frozen, graph, internals

PACKAGE = Path(kad.__file__).parent
IMAGES = np.random.default_rng(0).random((3, 6, 6, 2), np.float32)


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.convolution, self.norm = layers.Conv2D(2, 3, padding="same"), layers.BatchNormalization()

    def call(self, x):
        return x + self.norm(self.convolution(x))


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        rounding = layers.Lambda(lambda x: keras.ops.round(x * 255) / 255, output_shape=(6, 6, 2))
        self.body = keras.Sequential([rounding, Block(), Block(), layers.Flatten(), layers.Dense(4)])
        self.softmax = layers.Lambda(keras.activations.softmax)

    def call(self, x):
        return self.softmax(self.body(x))


@pytest.fixture(scope="module")
def network():
    keras.utils.set_random_seed(0)
    network = Network()
    network(IMAGES)
    return network


def test_a_subclassed_model_is_flattened_frozen_and_attacked(network):
    classifier = kad.Classifier(network)
    images, ends = classifier.network.input, classifier.network.output
    assert classifier.input_shape == (6, 6, 2) and len(ends["taps"]) == 2
    assert not any(isinstance(layer, Block) for layer in graph.sublayers(classifier.network))
    logits = tf.function(frozen.freeze(images, ends["logits"]))(IMAGES)
    np.testing.assert_allclose(logits, network.body(IMAGES), atol=1e-5)  # the very logits, not the log of the softmax
    assert np.all(np.argmax(network(kad.attacks.BIM(0.5)(network, IMAGES)), 1) != np.argmax(logits, 1))


def test_a_layers_own_weights_are_told_from_its_sublayers(network):
    block = network.body.layers[1]
    assert internals.has_own_weights(block.norm) and not internals.has_own_weights(block)


def test_a_custom_gradient_works_while_its_graph_lives_and_then_lets_it_go():
    doubled = internals.custom_gradient(lambda x: (x + 0, lambda gradient: 2 * gradient))
    function = tf.function(lambda x: tf.gradients(doubled(x), x)[0], autograph=False).get_concrete_function(IMAGES)
    assert np.all(function(IMAGES) == 2)
    alive = weakref.ref(function.graph)
    del function
    gc.collect()
    assert alive() is None


def test_the_operations_of_a_saved_model_are_listed(tmp_path):
    module = tf.Module()
    module.run = tf.function(tf.math.erf, input_signature=[tf.TensorSpec([None])])
    tf.saved_model.save(module, tmp_path)
    assert "Erf" in {node.op for node in internals.saved_model_nodes((tmp_path / "saved_model.pb").read_bytes())}


def test_onednn_is_asked_for_and_may_be_missing(monkeypatch):
    module = importlib.import_module("tensorflow.python.util._pywrap_util_port")
    assert internals.uses_onednn() == module.IsMklEnabled()
    monkeypatch.setitem(sys.modules, module.__name__, None)
    assert not internals.uses_onednn()


def test_private_modules_are_named_in_the_backend_alone_and_never_imported_with_the_package():
    for path in PACKAGE.rglob("*.py"):
        private = r"keras\.src|tensorflow\.(python|core|compiler)|tf\.__internal__"
        imported = rf"^(from|import) ({private})"
        found = re.search(imported if path.parent.name == "backend" else private, path.read_text("utf-8"), re.MULTILINE)
        assert not found, path


def test_another_keras_backend_is_named_on_import():
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    result = subprocess.run(
        [sys.executable, "-c", "import keras_advdetect"], env=environment, capture_output=True, text=True
    )
    assert "Keras is set to 'jax'. Set KERAS_BACKEND=tensorflow" in result.stderr.splitlines()[-1]
