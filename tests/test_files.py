import pytest

from autotune import files
from autotune.errors import UserError

YAML = "# Le modèle déployé à Genève, mesuré en µs\nop: qkv_a_gemm\nknobs:\n  tile: [8, 16]\n"
JSON = '{\n  "op": "qkv_a_gemm",\n  "knobs": {"tile": [8, 16]}\n}\n'


def bomb(twice):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {twice.format(i)}\n" for i in range(60))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("read", "text"), [(files.read_yaml, YAML), (files.read_json, JSON)], ids=["yaml", "json"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, read, text, encoding, newline):
    (tmp_path / "file").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read(tmp_path / "file") == {"op": "qkv_a_gemm", "knobs": {"tile": [8, 16]}}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, "utf-8") for text in ("x→y", "µs", "é", "注释", "a\N{NO-BREAK SPACE}b", "≤ 8 😀")]
    + [(text, "cp1252") for text in ("modèle", "Größe", "“chat” – 5 €")],  # noqa: RUF001
)
def test_a_short_text_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(f"op,note\nqkv_a_gemm,{text}\n".encode(encoding))
    assert files.read_text(tmp_path / "file") == f"op,note\nqkv_a_gemm,{text}\n"


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (files.read_json, "", "file is empty"),
        (files.read_json, '{\n"a": 1,\n<<<<<<< HEAD\n}', "file:3: not valid JSON: .* at '<<<<<<< HEAD'"),
        (files.read_json, '{\n"a": [1,', "file:2: not valid JSON: .* where the file ends"),
        (files.read_json, "[" * 100_000, "not usable JSON"),
        (files.read_yaml, "a:\n\tb: 1\n", r"file:2: not valid YAML: .* at '\\tb: 1'"),
        (files.read_yaml, "first: 1\nsecond: 2\nfirst: 3\n", "file:3: not valid YAML: 'first' appears twice"),
        (files.read_yaml, "format:\xa01\nop: qkv_a_gemm\nonly: true\n", "file:1: not valid YAML: a no-break space"),
        (files.read_yaml, "a: 1\n---\nb: 2\n", "expected a single document"),
        (files.read_yaml, "a: !!python/name:math.pi ''\n", "could not determine a constructor"),
        (files.read_yaml, "a: !!bool 7\n", "not usable YAML"),
        (files.read_yaml, "a: &a [*a]\n", "aliases written out, it has over 100,000 values"),
        (files.read_yaml, bomb("[*a{0}, *a{0}]"), "aliases written out"),
        (files.read_yaml, "# merges\n" + bomb("{{<<: [*a{0}, *a{0}]}}"), "aliases written out"),
        (files.read_yaml, "- 1\n" * 70_000, "larger than 0.25 MiB"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else value.__name__,
)
def test_a_broken_file_is_named_with_its_line(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "file")


def test_weights_given_by_mistake_are_refused(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="larger than 16 MiB"):
        files.read_json(tmp_path / "model.safetensors")


def test_a_write_that_fails_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "table").write_text("old")
    monkeypatch.setattr(files.os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        files.write_atomically(tmp_path / "table", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table": "old"}


def test_asking_whether_a_folder_is_writable_creates_nothing(tmp_path):
    files.require_writable(tmp_path / "a" / "b", "")
    assert not any(tmp_path.iterdir())


def test_a_digest_tells_where_parts_end():
    assert files.digest("ab", "c") == files.digest(b"ab", "c") != files.digest("a", "bc")
