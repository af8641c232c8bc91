import json

import pytest

from genloop import InputError, Segment, Transcript

TRANSCRIPT = Transcript(
    "é",
    (
        Segment(0, 59.9996, "a <b> & c\n\n1 --> 2", (1, 2)),
        Segment(60, 60, " "),
        Segment(3723.04, 3723.04, "é{\\i1}", (3,)),
    ),
    "fr",
    3724,
)


def test_srt():
    assert TRANSCRIPT.format("srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\na <\u2060b> & c 1 --\u2060> 2\n\n"
        "2\n01:02:03,040 --> 01:02:03,041\né{\u2060\\i1}\n\n"
    )


def test_vtt():
    assert TRANSCRIPT.format("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\na &lt;b&gt; &amp; c 1 --&gt; 2\n\n"
        "01:02:03.040 --> 01:02:03.041\né{\\i1}\n\n"
    )


def test_text_and_json():
    content = json.loads(TRANSCRIPT.format("json"))
    assert (content["text"], content["language"], content["duration"]) == ("é", "fr", 3724)
    assert [segment["text"] for segment in content["segments"]] == [segment.text for segment in TRANSCRIPT.segments]
    assert (TRANSCRIPT.format(), TRANSCRIPT.tokens) == ("é\n", (1, 2, 3))
    assert [Transcript("", ()).format(kind) for kind in ("text", "srt", "vtt")] == ["", "", "WEBVTT\n\n"]
    with pytest.raises(InputError, match="text, srt, vtt, json"):
        TRANSCRIPT.format("doc")


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize(
    "escape", ["\x1b[31m", "\x1b]52;c;aGk=\a", "\x1bP1$q\x1b\\", "\x9b2J", "\b\0\x7f", "\x1b\x1b[m"]
)
def test_subtitles_hold_no_terminal_escapes(kind, escape):
    transcript = Transcript(f"a{escape}é", (Segment(0, 1, f"a{escape}é"), Segment(1, 2, escape)))
    assert transcript.format(kind) == Transcript("aé", (Segment(0, 1, "aé"),)).format(kind)
    assert transcript.format() == f"a{escape}é\n"
