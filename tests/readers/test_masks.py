import numpy as np
import pytest
from PIL import Image

from burnish.config.shared import DataSettings
from burnish.errors import InputError
from burnish.readers import DataReport, Record
from burnish.readers.legend import IGNORED
from burnish.readers.masks import MaskSurvey

ROWS, COLUMNS = np.mgrid[:48, :64]
DISC = ((ROWS - 20) ** 2 + (COLUMNS - 25) ** 2 < 200).astype(np.uint8)
THREE = np.where(COLUMNS > 50, 2, DISC).astype(np.uint8)
RGB = np.array([(0, 0, 0), (0, 176, 0), (255, 0, 0)], np.uint8)


def values(classes, *levels):
    return Image.fromarray(np.array(levels, np.uint8 if max(levels) < 256 else np.uint16)[classes])


def with_palette(classes, colours):
    picture = Image.fromarray(classes.astype(np.uint8))
    picture.putpalette(colours.tobytes())
    return picture


def surveyed(folder, pictures, *, listed=None, ending="png", **settings):
    paths = [str(folder / f"{number}.{ending}") for number in range(len(pictures))]
    for path, picture in zip(paths, pictures):
        picture.save(path)
    if listed:
        (folder / "classes.txt").write_text(listed)
    report, records = DataReport("masks", splits={"train": {}}), [Record(mask=path) for path in paths]
    legend = MaskSurvey(paths).legend(report, DataSettings(**settings), {"train": records})
    return legend, report, [legend.read(path) for path in paths] if not report.refusals else []


@pytest.mark.parametrize(
    "picture",
    [
        values(DISC, 0, 1),
        values(DISC, 0, 255),
        values(DISC, 0, 65535),
        Image.fromarray(DISC > 0),
        with_palette(DISC, RGB),
        values(DISC, 0, 255).convert("RGB"),
        Image.merge("LA", [values(DISC, 0, 0), values(DISC, 0, 255)]),
    ],
)
def test_two_classes_read_alike_however_they_are_saved(tmp_path, picture):
    legend, report, (classes,) = surveyed(tmp_path, [picture])
    assert (legend.names, legend.ignored, report.warnings) == (("background", "object"), (), [])
    assert (classes == DISC).all()
    assert report.splits["train"]["pixel_shares"]["object"] == pytest.approx(100 * DISC.mean())


@pytest.mark.parametrize(
    "picture",
    [values(THREE, 0, 2, 7), values(THREE, 0, 128, 255), Image.fromarray(RGB[THREE]), with_palette(THREE, RGB)],
)
def test_classes_are_written_as_the_masks_had_them(tmp_path, picture):
    legend, _, (classes,) = surveyed(tmp_path, [picture])
    assert (classes == THREE).all()
    again = legend.picture(classes)
    assert (again.mode, again.tobytes()) == (picture.mode, picture.tobytes())
    assert again.convert("RGB").tobytes() == picture.convert("RGB").tobytes()


def test_palettes_that_differ_between_files_are_read_by_colour(tmp_path):
    _, _, found = surveyed(tmp_path, [with_palette(THREE, RGB), with_palette(2 - THREE, RGB[::-1])])
    assert all((classes == THREE).all() for classes in found)


@pytest.mark.parametrize(
    ("last", "options", "is_ignored"),
    [
        (255, {}, True),
        (255, {"ignore_value": "none"}, False),
        (255, {"listed": "0 a\n1 b\n2 c\n255 d"}, False),
        (3, {"listed": "a\nb\nc\nVoid"}, True),
        (3, {"listed": "a\nb\nc\nd", "ignore_value": "d"}, True),
        (9, {"ignore_value": 9}, True),
    ],
)
def test_what_is_ignored(tmp_path, last, options, is_ignored):
    drawn = np.where(ROWS < 5, 3, THREE)
    legend, _, (classes,) = surveyed(tmp_path, [values(drawn, 0, 1, 2, last)], **options)
    assert len(legend.names) == 4 - is_ignored
    assert (classes == np.where(ROWS < 5, IGNORED if is_ignored else 3, THREE)).all()


@pytest.mark.parametrize(
    ("picture", "listed", "names"),
    [
        (values(THREE, 0, 1, 2), "sky\nroad sign\ngrade 2\nunused\n", ("sky", "road sign", "grade 2", "unused")),
        (values(THREE, 0, 1, 2), "grade 3\ngrade 2\ngrade 1", ("grade 3", "grade 2", "grade 1")),
        (values(THREE, 0, 1, 2), "a\nb", ("background", "a", "b")),
        (values(THREE, 0, 128, 255), "a\nb\nc", ("a", "b", "c")),
        (values(THREE, 0, 2, 7), "7: c\n2: b\n0: a", ("a", "b", "c")),
        (Image.fromarray(RGB[THREE]), "#ff0000 c\n#00b000 b", ("background", "b", "c")),
        (with_palette(THREE, RGB), "# label:rgb\nc:255,0,0::\nb:0,176,0::\na:0,0,0::", ("a", "b", "c")),
    ],
)
def test_names_come_from_the_class_list(tmp_path, picture, listed, names):
    legend, _, (classes,) = surveyed(tmp_path, [picture], listed=listed)
    assert legend.names == names and (classes == THREE).all()


def test_names_in_no_known_order_are_not_guessed(tmp_path):
    legend, report, _ = surveyed(tmp_path, [Image.fromarray(RGB[THREE])], listed="a\nb\nc")
    assert legend.names == ("#000000", "#00b000", "#ff0000") and "are not used" in report.warnings[0]


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_smeared_masks_are_named_and_read_as_their_real_values(tmp_path, ending):
    sharp = values(THREE, 0, 255, 128).resize((256, 192), Image.Resampling.NEAREST)
    smeared = sharp if ending == "jpg" else sharp.resize((301, 211)).resize(sharp.size)
    legend, report, (classes,) = surveyed(tmp_path, [smeared], ending=ending)
    assert legend.values == (0, 128, 255) and f'smeared 1 mask: "0.{ending}"' in report.warnings[0]
    assert (np.array(legend.picture(classes)) == np.array(sharp)).mean() > 0.98


def test_indices_that_a_resize_made_up_are_named(tmp_path):
    _, report, _ = surveyed(tmp_path, [values(DISC, 0, 4).resize((97, 71), Image.Resampling.BILINEAR)])
    assert '"1", "2", "3"' in report.warnings[0]


def test_unfit_masks_are_named_with_their_cure(tmp_path):
    good, broken = tmp_path / "good.png", tmp_path / "broken.png"
    values(DISC, 0, 1).save(good)
    broken.write_bytes(good.read_bytes()[:60])
    survey = MaskSurvey([str(good), str(broken)])
    assert survey.problem(Record(mask=str(good)), (64, 48)) is None
    assert "is 64 x 48, and its image is 48 x 64" in survey.problem(Record(mask=str(good)), (48, 64))
    assert f"{broken} cannot be read" in survey.problem(Record(mask=str(broken)), (64, 48))
    assert "has no mask" in survey.problem(Record(), (64, 48))


def test_one_class_is_refused_and_an_unknown_value_is_named(tmp_path):
    assert "hold one class" in surveyed(tmp_path, [values(DISC, 3, 3)])[1].refusals[0]
    legend, _, _ = surveyed(tmp_path, [values(DISC, 0, 1)])
    values(DISC, 0, 5).save(tmp_path / "other.png")
    with pytest.raises(InputError, match="holds 5, which is no class"):
        legend.read(str(tmp_path / "other.png"))


@pytest.mark.parametrize(
    ("levels", "listed"),
    [
        ((0, 1, 2, 3), "a\nb\nc"),
        ((0, 1, 2, 99), "a\nb\nc"),
        ((0, 80, 160, 240), "a\nb\nc"),
        ((0, 80, 160, 240), "a\nb\nc\nd"),
    ],
)
def test_an_ignored_value_shifts_no_name(tmp_path, levels, listed):
    picture = values(np.where(ROWS < 5, 3, THREE), *levels)
    legend, report, _ = surveyed(tmp_path, [picture], listed=listed, ignore_value=levels[-1])
    assert (legend.names, legend.values, report.warnings) == (("a", "b", "c"), levels[:3], [])


@pytest.mark.parametrize("stated", ["255", "#ffffff"])
@pytest.mark.parametrize(
    "picture", [values(THREE, 0, 128, 255), Image.fromarray(np.uint8([(0, 0, 0), (0, 0, 255), (255, 255, 255)])[THREE])]
)
def test_white_is_ignored_as_a_number_or_as_a_colour(tmp_path, picture, stated):
    _, _, (classes,) = surveyed(tmp_path, [picture], ignore_value=stated)
    assert (classes == np.where(THREE == 2, IGNORED, THREE)).all()


def test_a_palettes_colour_is_ignored_and_one_that_no_mask_holds_is_named(tmp_path):
    legend, report, _ = surveyed(tmp_path, [with_palette(THREE, RGB)], ignore_value="#ff0000, #123456")
    assert legend.ignored == (2,) and '"#123456", which none' in report.warnings[0]


def test_jpeg_colours_are_the_listed_ones(tmp_path):
    sharp = Image.fromarray(RGB[THREE]).resize((256, 192), Image.Resampling.NEAREST)
    legend, _, (classes,) = surveyed(tmp_path, [sharp], ending="jpg", listed="#000000 a\n#00b000 b\n#ff0000 c")
    assert legend.names == ("a", "b", "c")
    assert (np.array(legend.picture(classes)) == np.array(sharp)).mean() > 0.98


def test_the_few_levels_of_a_halved_mask_are_no_classes_but_an_outline_is_one(tmp_path):
    legend, report, (_, classes) = surveyed(tmp_path, [values(DISC, 0, 255), halved := values(DISC, 0, 255).reduce(2)])
    assert legend.values == (0, 255) and 'smeared 1 mask: "1.png"' in report.warnings[0]
    assert (classes == (np.array(halved) > 127)).all()
    assert surveyed(tmp_path, [values(np.where(ROWS == 40, 2, DISC), 0, 255, 128)])[0].values == (0, 128, 255)


def test_a_negative_value_is_refused_until_it_is_ignored(tmp_path):
    picture = Image.fromarray(np.int32([0, 1, -9999])[THREE])
    assert "--data.ignore_value=-9999" in surveyed(tmp_path, [picture], ending="tif")[1].refusals[0]
    assert surveyed(tmp_path, [picture], ending="tif", ignore_value="-9999")[0].values == (0, 1)
