"""A damaged compressed file is a user's error, whichever library decompresses it."""

import pytest
from xopen import xopen

from tulkur.errors import TulkurError
from tulkur.utils.lines import read_lines


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_corrupt_stream_names_the_file(suffix, tmp_path):
    path = tmp_path / f"text.{suffix}"
    with xopen(path, "wt", threads=0) as file:
        file.writelines(f"line {index}\n" for index in range(5000))
    content = path.read_bytes()
    path.write_bytes(content[:10] + b"\xff" * 40 + content[50:])
    with pytest.raises(TulkurError, match=f"cannot read .*text.{suffix}"):
        list(read_lines(path))
