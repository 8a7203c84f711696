"""What would run on GPUs, on two logical CPU devices. Those must be set before TensorFlow starts."""

import subprocess
import sys

import keras
import tensorflow as tf

PROGRAM = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

import keras, numpy as np
import keras_advdetect as kad
from keras_advdetect import attacks
from keras_advdetect import digits
from keras_advdetect.attacks import base
from keras_advdetect.attacks import loop

images, labels = digits.load()
model = digits.train_classifier(images[:2000], labels[:2000], epochs=2)
few = images[-21:], labels[-21:]
suite = attacks.BIM(0.2, early_stop=True), attacks.DeepFool()
alone = [attack(kad.Classifier(model), *few) for attack in suite]

with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    spread = [attack(kad.Classifier(model), *few) for attack in suite]
    ds = images[2000:2300], labels[2000:2300]
    guard = kad.fit_detectors(model, ds, detectors="fast", attacks=suite[:1], seed=0, fpr=0.05)
guard.save("guard.keras")
kad.export(guard, "models")
assert keras.saving.load_model("guard.keras").predict(alone[0])["is_adversarial"].mean() > 0.7

base.accelerated = loop.accelerated = lambda: True
compiled = [attack(kad.Classifier(model), *few) for attack in suite]
for expected, *others in zip(alone, spread, compiled):
    assert np.abs(expected - few[0]).max() > 0.1
    assert all(np.mean(np.abs(other - expected) > 1e-3) < 0.005 for other in others)
"""


def test_two_replicas_and_xla_give_the_results_of_one_plain_graph(tmp_path):
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_a_guard_judges_without_tf32_and_leaves_it_as_it_was(guard, data):
    enabled, during = tf.config.experimental.tensor_float_32_execution_enabled, []
    callback = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda *_, **__: during.append(enabled()))
    guard.inspect(data["test"][0][:4], lambda _: during.append(enabled()))
    guard.predict(data["test"][0][:4], verbose=0, callbacks=[callback])
    assert during == [False, False] and enabled()
