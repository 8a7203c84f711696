"""The networks of the two papers."""

from keras_advdetect.models.darccc import capsnet, cnn_r
from keras_advdetect.models.resnet import resnet18

__all__ = ["capsnet", "cnn_r", "resnet18"]
