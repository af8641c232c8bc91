from hypothesis import given, settings
from hypothesis import strategies as st

from genloop.text.stops import Stops


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=3), max_size=10), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stops_are_found_however_the_text_is_split(pieces, stops):
    finder, text, shown = Stops(stops).finder({}), "", ""
    for piece in pieces:
        text += piece
        shown += finder.push(piece)
        starts = [text.index(stop) for stop in stops if stop in text]
        assert finder.found == bool(starts)
        if starts:
            assert shown == text[: min(starts)]
            return
        begun = [size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size])]
        assert shown == text[: len(text) - max(begun, default=0)]  # no more is held back than must be
    assert shown + finder.flush() == text
