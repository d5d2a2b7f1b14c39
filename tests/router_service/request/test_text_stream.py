import itertools

from hypothesis import example, given, settings
from hypothesis import strategies as st

from router_service.request.text_stream import TextStream


@given(st.lists(st.one_of(st.binary(max_size=3), st.sampled_from([b"\xf0\x9f", b"\x98", b"\x80", b"\xc3"]))))
def test_pieces_join_up_to_the_whole_decoded_at_once(pieces):
    stream = TextStream([])
    text = "".join(map(stream.push, pieces)) + stream.push(b"", last=True)
    assert text == b"".join(pieces).decode(errors="replace")


SCRIPTS = ["ab", "aé\u0301", "日本語", "🙂👍\u200d", "שלום", "a\ufffd"]


@st.composite
def pieces_and_stops(draw):
    """Bytes of one script, cut anywhere, perhaps with stray bytes among them."""
    letters = draw(st.sampled_from(SCRIPTS))
    parts = st.one_of(st.text(letters, max_size=8).map(str.encode), st.sampled_from([b"\x80", b"\xe6\x97"]))
    data = b"".join(draw(st.lists(parts, max_size=5)))
    cuts = [0, *sorted(draw(st.lists(st.integers(0, len(data))))), len(data)]
    stop = draw(st.lists(st.text(letters, min_size=1, max_size=4), max_size=4))
    return [data[start:end] for start, end in itertools.pairwise(cuts)], stop


def cut_at_stop(text, stop):
    for end in range(len(text) + 1):
        if matches := [string for string in stop if text[:end].endswith(string)]:
            longest = max(matches, key=len)
            return text[: end - len(longest)], longest
    return text, None


@settings(max_examples=1000)
@given(pieces_and_stops())
@example(([b"abc", b"d"], ["abcd", "bc"]))
@example(([b"abcd"], ["abcd", "bc"]))
def test_pieces_join_up_to_the_whole_cut_at_its_first_stop_string(case):
    (pieces, stop), sent = case, ""
    stream = TextStream(stop)
    for index, piece in enumerate(pieces):
        sent += stream.push(piece, last=index == len(pieces) - 1)
        if stream.matched:
            break
    assert (sent, stream.matched) == cut_at_stop(b"".join(pieces).decode(errors="replace"), stop)


@given(st.lists(st.text("abé", max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_a_push_works_on_no_more_old_text_than_could_start_a_stop_string(pieces, stop):
    """So the whole stream takes linear time."""
    stream, sent, whole = TextStream(stop), "", ""
    for piece in pieces:
        sent, whole = sent + stream.push(piece.encode()), whole + piece
        if stream.matched:
            return
        certain = next(
            (i for i in range(len(whole)) if any(s.startswith(whole[i:]) for s in stop)), len(whole)
        )
        assert (sent, stream._held) == (whole[:certain], whole[certain:])


def test_a_stop_string_that_was_passed_over_does_not_stop_later():
    stream = TextStream(["ab", "abcd"])
    assert [stream.push(b"ab", may_stop=False), stream.push(b"c"), stream.push(b"x")] == ["", "", "abcx"]
    assert stream.matched is None


def test_bytes_that_never_form_utf8_keep_flowing():
    stream = TextStream(["stop"])
    assert [stream.push(b"\xf0") for _ in range(5000)] == [""] + ["\ufffd"] * 4999
