"""Why an image file is not used."""


class Refused(Exception):
    """A file that could be read, but must not be used."""


def check_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Refused(f"has {width} x {height} pixels; the limit, images.most-pixels, is {limit:,}")
