"""Guard a Keras image classifier against adversarial inputs, measure the guard, and serve it.

    guard = kad.fit_detectors(model, ds)  # any Keras classifier, and clean labelled images
    out = guard.predict(images)  # out["class_id"], out["is_adversarial"], out["reconstruction_error"]
    kad.evaluate(guard, test_ds).save("report.html")
    kad.export(guard, "models/guard")

Here `kad` is this package: `import keras_advdetect as kad`. `help()` on each of these functions has its arguments.
`kad.attacks` holds the attacks, `kad.detectors` the detection methods, `kad.models` the networks of the two papers that
the package reproduces, and `kad.serving` the server and its client.
"""

import importlib.metadata

import keras_advdetect.backend  # noqa: F401  (first, since it checks that Keras runs on TensorFlow)
from keras_advdetect import attacks, detectors, models, serving
from keras_advdetect.classifier import Classifier
from keras_advdetect.data import Folder, Preprocessing
from keras_advdetect.evaluation import Report, evaluate
from keras_advdetect.fitting import Examples, fit_detectors, fit_guard, generate_examples
from keras_advdetect.guard import GuardedModel
from keras_advdetect.serving import export

__version__ = importlib.metadata.version("keras-advdetect")

__all__ = [
    "Classifier",
    "Examples",
    "Folder",
    "GuardedModel",
    "Preprocessing",
    "Report",
    "attacks",
    "detectors",
    "evaluate",
    "export",
    "fit_detectors",
    "fit_guard",
    "generate_examples",
    "models",
    "serving",
]
