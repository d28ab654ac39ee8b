"""Finding a font for user text that is drawn into an image."""

import unicodedata
from functools import cache

DEFAULT_FAMILY = "DejaVu Sans"  # bundled with matplotlib
PLACEHOLDER_FAMILIES = "Last Resort", ".LastResort"  # which draw a box for every code point
SHAPED_SCRIPTS = range(0x0900, 0x0E00)  # Devanagari to Sinhala


@cache
def find_font(text: str) -> str | None:
    """Return the path of an installed font that covers `text`.

    None if there is none, or if the text needs shaping or right-to-left layout, which Pillow does only with libraqm.
    """
    characters = {character for character in text if not character.isspace()}
    if any(unicodedata.bidirectional(c) in ("R", "AL") or ord(c) in SHAPED_SCRIPTS for c in characters):
        return None
    code_points = set(map(ord, characters))
    return next((path for path in _list_fonts() if _has_glyphs(path, code_points)), None)


@cache
def _list_fonts() -> list[str]:
    """The default font first, then upright fonts by the distance of their weight from regular."""
    from matplotlib import font_manager

    def get_rank(entry: font_manager.FontEntry) -> tuple[bool, bool, int, str]:
        weight = font_manager.weight_dict.get(entry.weight, entry.weight)  # type: ignore[arg-type]
        return entry.name != DEFAULT_FAMILY, entry.style != "normal", abs(int(weight) - 400), entry.fname

    entries = [entry for entry in font_manager.fontManager.ttflist if not entry.name.startswith(PLACEHOLDER_FAMILIES)]
    return [font_manager.findfont(DEFAULT_FAMILY), *(entry.fname for entry in sorted(entries, key=get_rank))]


def _has_glyphs(path: str, code_points: set[int]) -> bool:
    from matplotlib import font_manager

    try:
        font = font_manager.get_font(path)
    except OSError:  # matplotlib's font cache outlives uninstalled fonts
        return False
    return all(map(font.get_char_index, code_points))
