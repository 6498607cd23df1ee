import re
import sys

import pytest

from examples import generate, train

pytestmark = pytest.mark.large

TEXT = "Le café est prêt.\nThe quick brown fox jumps over the lazy dog.\n" * 30


def run(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    example.main()


def test_train_then_generate(tmp_path, monkeypatch, capsys, device):
    text, model = tmp_path / "text.txt", tmp_path / "model"
    text.write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(train, "SEQLEN", 32)
    run(train, monkeypatch, text, "--out", model, "--steps", 30, "--device", device)
    before, after = re.search(r"(\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert float(before) > 5 and float(after) < 1

    options = ["--top-k", 1, "--tokens", 10, "--device", device]
    run(generate, monkeypatch, model, "--prompt", "The quick brown", *options)
    assert capsys.readouterr().out == "The quick brown fox jumps\n"


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-8-sig", None), ("utf-16", None), ("utf-32", None), ("cp1252", "cp1252")],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved_as, named):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding=saved_as, newline="\r\n")
    assert bytes(train.read_text(path, named).tolist()) == TEXT.encode()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"first\n" + TEXT.encode("cp1252"), "not utf-8 at line 2"),
        (("plain " * 99).encode("utf-16-le"), "holds zero bytes"),
        (b"", "has 0 bytes of text"),
    ],
    ids=["unmarked cp1252", "unmarked utf-16", "empty"],
)
def test_unusable_text_is_named(tmp_path, monkeypatch, capsys, contents, message):
    (tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(SystemExit):
        run(train, monkeypatch, tmp_path / "text.txt")
    assert message in capsys.readouterr().err
