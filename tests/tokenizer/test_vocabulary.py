import msgspec
import pytest

from tokenloom.tokenizer.vocabulary import parse_vocabulary


@pytest.mark.parametrize("pieces", [["ab", "a", "", "\0", "▁é", "b", "ÿ"], ["a", "b", "a"], []])
def test_scored_pieces_read_as_a_dict_of_their_places(pieces):
    vocabulary, scored = parse_vocabulary(msgspec.Raw(msgspec.json.encode([[piece, -1.5] for piece in pieces])))
    expected = {piece: place for place, piece in enumerate(pieces)}
    assert scored
    assert len(vocabulary) == len(expected)
    assert list(vocabulary.items()) == list(expected.items())
    for piece in [*pieces, "", "▁", "ba", "\ud800"]:
        assert vocabulary.get(piece) == expected.get(piece)
