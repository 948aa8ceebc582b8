import pickle
from dataclasses import dataclass, field

import pytest

from tokenloom.read import ReadOptions, chunks, find_files, lines_before, portions


@dataclass
class Result:
    values: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    portions: int = 0

    @property
    def texts(self):
        return [value["text"] for value in self.values]

    @property
    def digests(self):
        return [chunk.digest() for chunk in self.chunks]


@pytest.fixture
def read(tmp_path):
    """Saves a file and reads it back, with lines counted from its start. Checks what holds for every format."""

    def run(name, content=None, *, portion=1 << 30, chunk=2 << 20, wanted=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (file,) = find_files(name, tmp_path)["train"]
        options, result, position = ReadOptions(**options), Result(), 0
        for part in portions(file, options, portion):
            assert part.start == position
            position, before, line, progress = part.stop, lines_before(file, options, part), 1, 0
            result.portions += 1
            for each in chunks(file, options, part, chunk, wanted):
                copy = pickle.loads(pickle.dumps(each))
                assert copy.digest() == each.digest()
                assert each.first_line == line
                assert each.progress >= 0
                line, progress = line + each.lines, progress + each.progress
                records = copy.parse()
                result.chunks.append(each)
                result.values += records.values
                result.lines += [before + number for number in records.lines]
                result.problems += [(before + number, cause) for number, cause in records.problems]
            assert progress == part.stop - part.start
        assert position == file.size
        assert len(result.values) == len(result.lines)
        return result

    return run
