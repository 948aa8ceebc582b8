"""Long texts are framed in another way than short ones, to the same documents."""

import pytest

from tokenloom import prepare


@pytest.mark.parametrize("size", [5, 3000])
@pytest.mark.parametrize("bos", [False, 1])
@pytest.mark.parametrize("eos", [False, 2])
def test_each_text_lies_between_the_tokens_that_were_asked_for(size, bos, eos):
    texts = ["a" * size, "b", "cd" * size]
    source = {"records": [{"text": text} for text in texts], "bos": bos, "eos": eos}
    store = prepare({"tokenizer": "bytes", "sources": {"texts": source}})["texts"]["train"]
    expected = [[*filter(None, [bos]), *text.encode(), *filter(None, [eos])] for text in texts]
    assert [store[number].tolist() for number in range(len(store))] == expected
