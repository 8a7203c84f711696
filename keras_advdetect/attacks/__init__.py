"""Attacks are small immutable values: `PGD(epsilon=8 / 255, steps=20)(model, images, labels)`."""

from keras_advdetect.attacks.adaptive import GuardSquare, OrthogonalPGD, SelectivePGD, WeightedPGD
from keras_advdetect.attacks.additive import JpegPGD, LowFrequencyPGD, LuminancePGD
from keras_advdetect.attacks.auto_pgd import AutoPGD
from keras_advdetect.attacks.averaged import AveragedPGD
from keras_advdetect.attacks.base import Attack
from keras_advdetect.attacks.carlini_wagner import CarliniWagner
from keras_advdetect.attacks.deepfool import DeepFool
from keras_advdetect.attacks.feature_matching import FeatureMatching
from keras_advdetect.attacks.functional import Recolor, Reflection, Shading, Warp
from keras_advdetect.attacks.gradient import BIM, FGSM, MIM, PGD
from keras_advdetect.attacks.patch import Frame, Patch
from keras_advdetect.attacks.rays import RayS
from keras_advdetect.attacks.rbim import RBIM
from keras_advdetect.attacks.resized import ThroughResize
from keras_advdetect.attacks.square import Square

__all__ = [
    "BIM",
    "FGSM",
    "MIM",
    "PGD",
    "RBIM",
    "Attack",
    "AutoPGD",
    "AveragedPGD",
    "CarliniWagner",
    "DeepFool",
    "FeatureMatching",
    "Frame",
    "GuardSquare",
    "JpegPGD",
    "LowFrequencyPGD",
    "LuminancePGD",
    "OrthogonalPGD",
    "Patch",
    "RayS",
    "Recolor",
    "Reflection",
    "SelectivePGD",
    "Shading",
    "Square",
    "ThroughResize",
    "Warp",
    "WeightedPGD",
]
