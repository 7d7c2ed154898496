"""tools/test runs this file on both major versions of tokenizers."""

import pickle

import pytest
import torch
from tokenizers import Tokenizer

from tests.stages.helpers import WORDS, rows, write, write_tokenizer
from wdsgen import WdsgenError, bucket_batch, cfg_dropout, decode, tokenize

END = 1


def ids_of(stage, caption):
    (batch,) = stage([{"caption": [caption]}])
    return batch["text_ids"][0].tolist()


@pytest.mark.parametrize("options", [{}, {"fill_id": 0}, {"eos_id": 5}, {"append_eos": False}], ids=str)
def test_ids_are_cut_ended_and_filled_to_whole_blocks(run, tmp_path, tokenizer, options):
    dataset = write(tmp_path, [{"caption.txt": " ".join(map(str, range(count)))} for count in range(15)])
    stage = tokenize(tokenizer, block_size=4, max_tokens=14, **options)
    end = options.get("eos_id", END)
    for batch in run(dataset, bucket_batch(5), decode(), stage):
        longest = max(map(len, batch["text_ids"]))
        for row in rows([batch]):
            ids = [WORDS.index(word) for word in row["caption"].split()]
            ids = [*ids[:11], end] if options.get("append_eos", True) else ids[:12]
            while len(ids) % 4 or not ids:
                ids.append(options.get("fill_id", end))
            assert (row["text_ids"].dtype, row["text_ids"].tolist()) == (torch.int64, ids)
            assert row["text_valid"].tolist() == [True] * len(ids) + [False] * (longest - len(ids))


def test_a_dropped_caption_is_one_block_of_end_of_text(run, tmp_path, tokenizer):
    dataset = write(tmp_path, [{"caption.txt": "a cat"}])
    (batch,) = run(dataset, bucket_batch(1), decode(), cfg_dropout(1), tokenize(tokenizer))
    assert batch["text_ids"][0].tolist() == [END] * 16


def test_a_caption_that_spells_out_a_special_token_stays_text(tokenizer):
    words = ["a", "<|", "endoftext", "|>"]
    assert ids_of(tokenize(tokenizer, block_size=1), "a <|endoftext|>") == [*map(WORDS.index, words), END]


def test_a_file_a_folder_an_object_and_a_pickle_agree(tokenizer):
    own = Tokenizer.from_file(str(tokenizer))
    before = own.to_str()
    stages = [tokenize(given, block_size=1) for given in (tokenizer, str(tokenizer.parent), own)]
    for stage in [*stages, pickle.loads(pickle.dumps(stages[-1]))]:
        assert ids_of(stage, "a photo of a cat") == [2, 3, 4, 2, 5, END]
    assert own.to_str() == before


def test_the_end_of_text_token_comes_from_the_config_beside_the_file(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "dog"}}')
    assert ids_of(tokenize(tmp_path, block_size=1), "a") == [2, WORDS.index("dog")]


def test_olmo_2s_tokenizer_gives_its_published_ids(shared_data):
    stage = tokenize(shared_data / "tokenizer", block_size=8)
    assert ids_of(stage, "a photo of a cat") == [64, 6685, 315, 264, 8415, 100257, 100257, 100257]
    spelt = ids_of(stage, "<|endoftext|>")
    assert spelt.index(100257) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eos_id": 100257}, "not in the tokenizer's vocabulary"),
        ({"fill_id": -1}, "fill_id"),
        ({"max_tokens": 8}, "max_tokens"),
    ],
)
def test_bad_arguments_are_refused(tokenizer, options, message):
    with pytest.raises(WdsgenError, match=message):
        tokenize(tokenizer, **options)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for given in (tmp_path / "other.json", tmp_path, "some-org/some-model", object()):
        with pytest.raises(WdsgenError, match=r"tokenizer\.json"):
            tokenize(given)
