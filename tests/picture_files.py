"""One table of picture files for every route. Each upright picture is the same digit, in colour."""

import io
import struct
import zlib

import numpy as np
import tensorflow as tf
from PIL import Image, PngImagePlugin

from keras_advdetect import digits

DIGIT = Image.fromarray(np.uint8(255 * digits.load()[0][5000, ..., 0])).resize((45, 38), Image.BICUBIC)
COLOUR = Image.merge("RGB", [DIGIT, DIGIT.point(lambda x: x * 0.8), DIGIT.point(lambda x: 20 + x * 0.9)])
CLEAR = Image.merge("RGBA", [*COLOUR.split(), DIGIT.point(lambda x: 255 - x)])
# For each EXIF orientation, what a camera stores.
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}
TURNS[8] = "ROTATE_270"
ENTRY = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)  # the EXIF entry for orientation 6
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def stored(orientation):
    return COLOUR.transpose(Image.Transpose[TURNS[orientation]])


def turned(kind, orientation, endian=">", **options):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "A camera's maker", orientation
    return saved(stored(orientation), kind, exif=exif.tobytes(), **options)


def with_segment(jpeg, marker, body):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + jpeg[2:]


def with_exif(picture, directories):
    return with_segment(saved(picture, "JPEG"), 0xE1, b"Exif\0\0MM\0*\0\0\0\x08" + directories)


def with_text(picture, key, text, compressed=False):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text, zip=compressed)
    return saved(picture, "PNG", pnginfo=info)


def animated(kind, **options):
    return saved(COLOUR, kind, save_all=True, append_images=[COLOUR.rotate(90), COLOUR.rotate(45)], **options)


def deep(picture, white=65_535):
    return tf.io.encode_png(np.uint16(np.round(np.atleast_3d(picture) * (white / 255)))).numpy()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def blank_png(width, height):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes((1 + (width + 7) // 8) * height), 1))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")


def spliced(file, at, part):
    return file[:at] + part + file[at + len(part) :]


def four_channel_bmp(compression):
    """Written by hand, since Pillow's versions differ in whether they declare the alpha channel."""
    pixels, masks = CLEAR.tobytes("raw", "BGRA", 0, -1), (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    header = struct.pack("<IiiHHII16x4I52x", 108, *CLEAR.size, 1, 32, compression, len(pixels), *masks)
    return struct.pack("<2sI4xI", b"BM", 122 + len(pixels), 122) + header + pixels


PNG, JPEG, BMP = (saved(COLOUR, kind) for kind in ("PNG", "JPEG", "BMP"))

# Every route reads these.
COMMON = {
    "JPEG": JPEG,
    "grey JPEG": saved(DIGIT, "JPEG"),
    "progressive JPEG": saved(COLOUR, "JPEG", progressive=True, subsampling=0),
    **{f"JPEG, orientation {each}": turned("JPEG", each, "<>"[each % 2]) for each in TURNS},
    "JPEG, orientation past 4 kB": with_segment(turned("JPEG", 6), 0xFE, b"x" * 9000),
    "JPEG, orientation on the thumbnail alone": with_exif(COLOUR, b"\0\0\0\0\0\x0e\0\1" + ENTRY + bytes(4)),
    "JPEG, an EXIF entry in a comment": with_segment(JPEG, 0xFE, ENTRY),
    "JPEG, orientation in EXIF and XMP": turned("JPEG", 6, xmp=XMP),
    "PNG": PNG,
    **{f"PNG in mode {mode}": saved(COLOUR.convert(mode), "PNG") for mode in ("1", "L", "P")},
    "PNG with 16 colours": saved(COLOUR.quantize(16), "PNG", bits=4),
    "transparent PNG": saved(CLEAR, "PNG"),
    "transparent grey PNG": saved(CLEAR.convert("LA"), "PNG"),
    "transparent palette PNG": saved(CLEAR.quantize(), "PNG"),
    "PNG with a gamma": PNG[:33] + chunk(b"gAMA", struct.pack(">I", 100_000)) + PNG[33:],
    "PNG, orientation 8": turned("PNG", 8),
    "PNG, upright in XMP": with_text(COLOUR, "XML:com.adobe.xmp", "<tiff:Orientation>1</tiff:Orientation>"),
    "16-bit grey PNG": deep(DIGIT),
    "16-bit colour PNG": deep(COLOUR),
    "16-bit transparent PNG": deep(CLEAR),
    "lossy WebP": saved(COLOUR, "WEBP"),
    "lossless WebP": saved(COLOUR, "WEBP", lossless=True),
    "transparent lossy WebP": saved(CLEAR, "WEBP"),
    "transparent lossless WebP": saved(CLEAR, "WEBP", lossless=True),
    "WebP, orientation 6": turned("WEBP", 6),
    "GIF": saved(COLOUR, "GIF"),
    "grey GIF with a comment": saved(DIGIT, "GIF", comment="a digit", interlace=False),
    "animated GIF": animated("GIF", loop=0, duration=50),
    "BMP": BMP,
    "grey BMP": saved(DIGIT, "BMP"),
    "32-bit BMP": four_channel_bmp(compression=0),
    "BMP, an EXIF entry in its pixels": spliced(BMP, 60, ENTRY),
}
# Pillow reads these, and the graph flags them.
RARE = {
    "CMYK JPEG": saved(COLOUR.convert("CMYK"), "JPEG"),
    "JPEG, orientation in XMP alone": saved(stored(6), "JPEG", xmp=XMP),
    "JPEG, orientation after a broken entry": with_exif(
        COLOUR, b"\0\2" + struct.pack(">HHII", 0x010F, 2, 99, 9999) + ENTRY + bytes(4)
    ),
    "PNG, orientation in XMP": with_text(stored(6), "XML:com.adobe.xmp", XMP.decode()),
    "PNG, orientation in compressed XMP": with_text(stored(6), "XML:com.adobe.xmp", XMP.decode(), True),
    "PNG with one transparent colour": saved(DIGIT, "PNG", transparency=0),
    "animated PNG": animated("PNG"),
    "animated WebP": animated("WEBP"),
    "WebP, orientation in XMP": saved(stored(6), "WEBP", xmp=XMP),
    "WebP with undeclared transparency": spliced(COMMON["transparent lossy WebP"], 20, b"\0"),
    "transparent GIF": saved(COLOUR.quantize(), "GIF", transparency=0),
    "palette BMP": saved(COLOUR.quantize(), "BMP"),
    "transparent BMP": four_channel_bmp(compression=3),
    "1-bit BMP": saved(DIGIT.convert("1"), "BMP"),
    "TIFF, orientation 6": turned("TIFF", 6),
    "CMYK TIFF": saved(COLOUR.convert("CMYK"), "TIFF"),
    "16-bit TIFF": saved(Image.fromarray(np.uint16(DIGIT) * 257), "TIFF"),
    "AVIF": saved(COLOUR, "AVIF", speed=10),
    "PPM": saved(COLOUR, "PPM"),
}
# Every route flags these. Each has a part of the reason that Pillow's routes give.
BAD = {
    "empty": (b"", "not a picture"),
    "text": (b"Not found", "not a picture"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40), "heif-convert"),
    "cut PNG": (PNG[:200], "cannot be read"),
    "cut JPEG": (JPEG[:-200], "cannot be read"),
    "cut WebP": (COMMON["lossy WebP"][:100], "cannot be read"),
    "cut GIF": (COMMON["GIF"][:-200], "cannot be read"),
    "cut BMP": (BMP[:-200], "cannot be read"),
    "GIF of no known version": (spliced(COMMON["GIF"], 4, b"0"), "not a picture"),
    "PNG with damaged pixels": (spliced(PNG, 41, bytes(20)), "cannot be read"),
    "too many pixels": (blank_png(9000, 9000), "64,000,000"),
    "too wide a PNG": (blank_png(12_000_000, 1), "32,768"),
    "too high a PNG": (blank_png(1, 40_000), "32,768"),
    "too wide a BMP": (saved(Image.new("L", (40_000, 1)), "BMP"), "32,768"),
    "float TIFF": (saved(DIGIT.convert("F"), "TIFF"), "floats"),
}
ALL = {**COMMON, **RARE, **{name: file for name, (file, _) in BAD.items()}}
