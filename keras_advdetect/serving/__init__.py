"""Shipping a guard: the export for TF Serving, a server, its query history, and a client."""

from keras_advdetect.serving.causes import Cause
from keras_advdetect.serving.client import Client
from keras_advdetect.serving.exporting import export
from keras_advdetect.serving.history import History
from keras_advdetect.serving.server import Server

__all__ = ["Cause", "Client", "History", "Server", "export"]
