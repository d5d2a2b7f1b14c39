from hypothesis import given
from hypothesis import strategies as st

from router_service.text_stream import TextStream


@given(st.lists(st.one_of(st.binary(max_size=3), st.sampled_from([b"\xf0\x9f", b"\x98", b"\x80", b"\xc3"]))))
def test_pieces_join_up_to_the_whole_decoded_at_once(pieces):
    stream = TextStream([])
    text = "".join(map(stream.push, pieces)) + stream.push(b"", last=True)
    assert text == b"".join(pieces).decode(errors="replace")


@given(st.lists(st.text("abé", max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_and_holds_back_no_more_than_it_must(pieces, stop):
    stream, sent, whole = TextStream(stop), "", ""
    for piece in pieces:
        sent, whole = sent + stream.push(piece.encode()), whole + piece
        if starts := [whole.index(string) for string in stop if string in whole]:
            assert (stream.stopped, sent) == (True, whole[: min(starts)])
            return
        certain = next((i for i in range(len(whole)) if any(s.startswith(whole[i:]) for s in stop)), None)
        assert (stream.stopped, sent) == (False, whole[:certain])
    assert sent + stream.push(b"", last=True) == whole


def test_a_stop_string_that_was_passed_over_does_not_stop_later():
    stream = TextStream(["ab", "abcd"])
    assert [stream.push(b"ab", may_stop=False), stream.push(b"c"), stream.push(b"x")] == ["", "", "abcx"]
    assert not stream.stopped


def test_bytes_that_never_form_utf8_keep_flowing():
    stream = TextStream(["stop"])
    assert [stream.push(b"\xf0") for _ in range(5000)] == [""] + ["\ufffd"] * 4999
