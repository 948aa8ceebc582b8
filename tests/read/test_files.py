import pytest

from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.read import ReadOptions, find_files


@pytest.fixture
def find(tmp_path):
    def run(files, *existing, options=None):
        for name in existing:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("x")
        return {split: [file.name for file in found] for split, found in find_files(files, tmp_path, options).items()}

    return run


def test_files_come_once_and_in_byte_order(find):
    names = ["d/B.txt", "d/a b.txt", "d/a/z.txt", "d/a10.txt", "d/a2.txt", "d/é.TXT"]
    assert find(["d/é.TXT", "d/**/*.txt", "./d/../d"], *names) == {"train": names}


def test_names_in_a_folder_mark_splits(find):
    expected = {
        "train": ["d/contest.txt", "d/train-00001-of-00004.parquet", "d/train/test_cases.txt"],
        "test": ["d/Test/a.txt", "d/banking_test.csv"],
        "validation": ["d/dev.jsonl.gz", "d/val0.txt", "d/wiki.valid.txt"],
    }
    assert find("d", *(name for names in expected.values() for name in names)) == expected


def test_names_mark_nothing_in_paths_globs_and_maps(find):
    assert find("d/test.txt", "d/test.txt", "e/a.txt") == find("d/*") == {"train": ["d/test.txt"]}
    assert find({"train": "d", "dev": ["e"]}) == {"train": ["d/test.txt"], "validation": ["e/a.txt"]}


def test_hidden_files_and_notes_are_left_out(find):
    notes = ["d/.a.txt", "d/.git/a.txt", "d/README.md", "d/LICENSE", "d/LICENSE-MIT.txt", "d/dataset_info.json"]
    assert find("d", "d/license_plates.txt", *notes) == find("d/**") == {"train": ["d/license_plates.txt"]}
    assert find("*/README.md") == {"train": ["d/README.md"]}


def test_files_of_unknown_type_are_named_or_taken_with_a_format(find):
    with pytest.warns(TokenloomWarning, match=r"1 file of unknown type \(b\.py\)"):
        assert find("d", "d/a.txt", "d/b.py") == {"train": ["d/a.txt"]}
    assert find("d", options=ReadOptions(format="text")) == {"train": ["d/a.txt", "d/b.py"]}


def test_folders_that_a_glob_matches_are_read_or_named(find):
    assert find("d/*", "d/x/a.txt") == {"train": ["d/x/a.txt"]}
    with pytest.warns(TokenloomWarning, match=r"folders that it matches \(x\)"):
        assert find("d/*", "d/b.txt") == {"train": ["d/b.txt"]}


def test_a_path_that_exists_is_not_a_glob(find):
    assert find("a[1].txt", "a[1].txt", "a1.txt") == {"train": ["a[1].txt"]}


def test_an_absolute_path_is_shown_as_given(find, tmp_path):
    assert find(str(tmp_path / "*.txt"), "a.txt") == {"train": [(tmp_path / "a.txt").as_posix()]}


def test_a_link_back_up_is_not_followed(find, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    assert find("d", "d/a.txt") == {"train": ["d/a.txt"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.txt", "web/*.jsonl"], r"web/\*\.jsonl: this glob matches nothing"),
        ("b.txt", "b.txt: no such file"),
        ([], "nothing is listed"),
        ("notes", "holds no data files"),
        ("mixed", "marks both test and train"),
        ({"train": "*.txt", "test": "a.txt"}, "a.txt is in both train and test"),
    ],
)
def test_mistakes_are_named(find, files, message):
    with pytest.raises(TokenloomError, match=message):
        find(files, "a.txt", "notes/README.md", "mixed/train_test.csv")
