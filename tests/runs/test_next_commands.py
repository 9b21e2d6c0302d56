import shlex
from pathlib import Path

import pytest

from burnish.cli import command_parser
from burnish.runs.commands import command_line


def pasted(words, run, **options):
    _, name, *rest = shlex.split(command_line(words, Path(run), **options))
    return command_parser(name).parse_args(rest)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("folder", ["my run", "-run", "--json", "RUN/~", "it's $HOME"])
@pytest.mark.parametrize("text", ["RUN", "--small-red", "-1", "--free", 'a "b" $c `d` it\'s', "- a list"])
def test_each_word_arrives_as_what_it_was(tmp_path, monkeypatch, relative, folder, text):
    monkeypatch.chdir(tmp_path)
    image = Path.cwd() / "-a b.png"
    asked = pasted(["ask", "RUN", str(image), text, "--free"], folder, relative=relative)
    assert (Path(asked.model).absolute(), Path(asked.image).absolute()) == (Path.cwd() / folder, image)
    assert (asked.question, asked.free) == (text, True)
    assert pasted(["generate", "RUN", text], folder, relative=relative).text == text
    assert pasted(["search", "RUN", str(image), text], folder, relative=relative).query == text


@pytest.mark.parametrize("text", ["notes.txt", "see my photo.JPG", "data", "--", "a\x1b[2Jb", "long " * 200])
def test_a_text_that_would_be_misread_gives_way(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    assert pasted(["generate", "RUN", text], "run").text == "Your text"


def test_an_image_stays_the_query(tmp_path):
    (image := tmp_path / "a.png").touch()
    assert pasted(["search", "RUN", str(tmp_path), str(image)], "run").query == str(image)
