"""The forms that a data set can take. Everything above this package sees batches of images and integer labels."""

from keras_advdetect.data.image_set import ImageSet
from keras_advdetect.data.input_spec import InputSpec
from keras_advdetect.data.labels import as_labels
from keras_advdetect.data.preprocessing import Preprocessing
from keras_advdetect.data.sampling import Sample, fingerprints, once, sample
from keras_advdetect.data.source import Described, Folder, Records, Source
from keras_advdetect.data.sources import open_source

__all__ = [
    "Described",
    "Folder",
    "ImageSet",
    "InputSpec",
    "Preprocessing",
    "Records",
    "Sample",
    "Source",
    "as_labels",
    "fingerprints",
    "once",
    "open_source",
    "sample",
]
