"""The reasons for which a service flags an image."""

import enum


class Cause(enum.IntEnum):
    """Why an image was flagged, as `History.causes` returns it and `/metrics` counts it.

    Keep it from callers: it would tell an attacker which check to work on.

    Attributes:
        NONE: The image was not flagged.
        DETECTOR: The guard flagged the image by itself.
        CLASS_CHANGE: It is nearly the same as a recent image that got another class.
        RETRY: It is nearly the same as recent images that were flagged.
        UNREADABLE: The server could not decode it.
        SCALING: It is a picture file that turns into another picture when it is resized.

    Example:
        >>> [kad.serving.Cause(cause).name for cause in history.causes(images, classes, flags)]
    """

    NONE = 0
    DETECTOR = 1
    CLASS_CHANGE = 2
    RETRY = 3
    UNREADABLE = 4
    SCALING = 5
