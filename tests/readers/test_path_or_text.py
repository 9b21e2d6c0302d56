import pytest

from burnish.errors import InputError
from burnish.readers.path_or_text import names_image_file


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my photos").mkdir()
    for name in ("my photos/cat.jpg", "my photos/scan", "cat", "my holiday photo.jpg", "dog.png"):
        (tmp_path / name).touch()


@pytest.mark.parametrize(
    "query",
    [
        *("typo.jpg", "fotos/cat.JPG", "my cat.png", "my photos/a big cat.jpg", "my photos/cat.jgp", "my photos/cat"),
        *(r"C:\Users\Ann Lee\a cat.jpg", "Screenshot 2024-01-01 at 10.00.00.png", "~/cat.tiff"),
        *("my holiday phto.jpg", "dog.pgn"),
    ],
)
def test_a_mistyped_path_is_refused(query):
    with pytest.raises(InputError, match="no image file"):
        names_image_file(query)


@pytest.mark.parametrize(
    "query",
    [
        *("a red/orange circle, approx. 0.5 cm wide.", "black/white", "cat", "my photos", "node.js", "3.5", "/r", ""),
        *("an icon named logo.png", "saved as .png", "my holiday photo", "a very long sentence " * 300),
    ],
    ids=lambda query: query[:20],
)
def test_words_stay_a_text(query):
    assert not names_image_file(query)


def test_an_image_is_found_with_or_without_an_ending():
    assert names_image_file("my photos/cat.jpg") and names_image_file("my photos/scan")


def test_a_sentence_that_could_be_a_files_name_is_said_to_be_taken_as_a_text(capsys):
    assert not names_image_file("an icon named logo.png")
    assert "taken as a text" in capsys.readouterr().err
