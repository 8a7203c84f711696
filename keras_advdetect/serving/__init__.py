"""Shipping a guard: the export for TF Serving, a client, and a small server for machines without TF Serving."""

from keras_advdetect.serving.client import Client
from keras_advdetect.serving.exporting import export
from keras_advdetect.serving.server import Server

__all__ = ["Client", "Server", "export"]
