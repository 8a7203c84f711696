"""Brings a data set to a classifier, and checks that the two belong together."""

from keras_advdetect.loading.reading import read

__all__ = ["read"]
