"""Any Pillow image as the upright 8-bit RGB picture that a person sees. Releases carry a copy of this file."""

from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def to_rgb(image: Image.Image) -> Image.Image:
    """Apply the orientation tag, scale deep samples to 8 bits, and lay what is transparent over white."""
    image.load()  # Some formats turn themselves as they load, and drop the tag.
    turn = _TURNS.get(orientation(image))
    picture = image
    if picture.mode == "F" or picture.mode.startswith("I"):
        picture = _to_8_bits(picture)
    if picture.has_transparency_data:
        layer = (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")
        picture = Image.new("RGB", layer.size, "white")
        picture.paste(layer, mask=layer)
    elif picture.mode != "RGB":
        picture = picture.convert("RGB")
    if turn is not None:
        picture = picture.transpose(turn)
    if picture is not image:
        picture.info = {}  # Without the tag, a second call changes nothing.
    return picture


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata fails in many ways, and viewers show such a picture as stored.
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    import numpy as np  # Here, because `burnish check` starts sooner without it.

    values = np.nan_to_num(np.asarray(image).astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    # A fixed range keeps brightness comparable between files. Only values outside the usual ones are stretched.
    ranges = (1, 255, 65535) if image.mode == "F" else (65535,)
    if low >= 0 and high <= ranges[-1]:
        low, high = 0, next(top for top in ranges if high <= top)
    scale = 255 / ((high - low) or 1)
    return Image.fromarray(np.rint(values * scale - low * scale).clip(0, 255).astype(np.uint8))
