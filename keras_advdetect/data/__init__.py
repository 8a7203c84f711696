"""The forms that a data set can take. Everything above this package sees batches of images and integer labels."""

from keras_advdetect.data.labels import as_labels
from keras_advdetect.data.sampling import Sample, fingerprints, sample
from keras_advdetect.data.sources import Folder, Source, open_source

__all__ = ["Folder", "Sample", "Source", "as_labels", "fingerprints", "open_source", "sample"]
