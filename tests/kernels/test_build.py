import shutil

from revformer.kernels.build import load_library


def test_a_change_in_a_header_of_a_header_gives_a_new_build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (first := tmp_path / "first" / "op").mkdir(parents=True)
    (first / "cpu.cpp").write_text('#include "../a.h"\nextern "C" int answer() { return N; }')
    (first.parent / "a.h").write_text('#include "b.h"\n')
    (first.parent / "b.h").write_text("#define N 1\n")
    second = shutil.copytree(first.parent, tmp_path / "second") / "op"
    (second.parent / "b.h").write_text("#define N 2\n")
    assert [load_library(folder / "cpu.cpp").answer() for folder in (first, second)] == [1, 2]
