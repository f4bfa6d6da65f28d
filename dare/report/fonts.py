"""Finds a font for the letters of a label that the figure's own font lacks."""

import contextlib
import functools
import warnings

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.text import Text

from dare.core.checks import LabelWarning


def _lacking(path: str, letters: str) -> str:
    font = font_manager.get_font(path)
    return "".join(letter for letter in letters if not font.get_char_index(ord(letter)))


@functools.cache
def _family_with(letters: str) -> str | None:
    """An installed font that has them all. Matplotlib's own list misses those installed after it."""
    paths = font_manager.findSystemFonts()
    for path in sorted(paths, key=lambda path: ("bold" in path.lower(), path)):
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):
            if not _lacking(path, letters):
                font_manager.fontManager.addfont(path)
                return font_manager.get_font(path).family_name
    return None


def cover_letters(artist: Artist) -> None:
    """Gives each text in `artist` a second font if it needs one, or warns that there is none."""
    for text in artist.findobj(Text):
        letters = "".join(dict.fromkeys(c for c in text.get_text() if not c.isascii()))
        if not letters:
            continue
        if not (missing := _lacking(font_manager.findfont(text.get_fontproperties()), letters)):
            continue
        if family := _family_with(missing):
            text.set_fontfamily([*text.get_fontfamily(), family])
        else:
            warnings.warn(
                f"No installed font has the letters {missing[:20]}, so the figure shows boxes in "
                "their place. Install one, such as Noto Sans CJK for Japanese, or change the label.",
                LabelWarning,
                stacklevel=1,
            )
