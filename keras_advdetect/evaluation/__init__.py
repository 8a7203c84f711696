"""What a guard stops and what it does not."""

from keras_advdetect.evaluation.evaluating import evaluate
from keras_advdetect.evaluation.gates import Limits
from keras_advdetect.evaluation.report import Report

__all__ = ["Limits", "Report", "evaluate"]
