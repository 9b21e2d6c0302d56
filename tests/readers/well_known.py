"""Small imitations of well-known data sets and of what tools export, each with the records that it holds."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tests.readers.drawn import as_csv, as_lines, picture, save

PHOTO, MASK = "photo", "mask"
N = range(1, 9)
LAYOUTS = {}


class Layout(NamedTuple):
    files: dict
    records: list
    """With "split", where the data has its own."""
    data: str = "."
    settings: dict = {}  # noqa: RUF012
    unused: tuple = ()
    """What the warnings must name as not used. Nothing else may be."""


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def encoded(name, kind):
    image, content = picture(zlib.crc32(name.encode())), io.BytesIO()
    if kind == MASK:
        image = Image.new("L", image.size)
        image.paste(1 if name.endswith(".png") else 255, (8, 8, 16, 16))
    image.save(content, Image.registered_extensions()[Path(name).suffix.lower()])
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        if content in (PHOTO, MASK):
            content = encoded(name, content)
        save(root / name, content if isinstance(content, str | bytes) else json.dumps(content))
    return root


def shard(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, held in members.items():
            held = encoded(name, held) if held in (PHOTO, MASK) else held.encode()
            member = tarfile.TarInfo(name)
            member.size = len(held)
            archive.addfile(member, io.BytesIO(held))
    return content.getvalue()


def each(pattern, content=PHOTO, numbers=N):
    return {spelt(pattern, n): content(n) if callable(content) else content for n in numbers}


def spelt(pattern, n):
    return pattern.format(n=n, split=split(n), animal=animal(n))


def split(n):
    return "train" if n <= 6 else "val"


def animal(n):
    return ("cat", "dog")[n % 2]


def tags(n):
    return [["clear"], ["clear", "water"], ["haze", "water"], ["haze"]][n % 4]


def said(n):
    return f"A {animal(n)}, number {n}, sits here."


def asked(n):
    return f"Which animal is number {n}?"


def records(pattern, numbers=N, **roles):
    made = [{role: value(n) if callable(value) else spelt(value, n) for role, value in roles.items()} for n in numbers]
    return [({"image": spelt(pattern, n)} if pattern else {}) | record for n, record in zip(numbers, made)]


def lines(pattern, numbers=N):
    return "".join((pattern(n) if callable(pattern) else spelt(pattern, n)) + "\n" for n in numbers)


def by_split(pattern, line):
    return {pattern.format(split=name): lines(line, [n for n in N if split(n) == name]) for name in ("train", "val")}


def masked(image, mask, more=None, unused=(), **roles):
    files = each(image) | each(mask, MASK) | (more or {})
    return Layout(files, records(image, mask=mask, **roles), unused=unused)


# Labels


@layout
def dog_breeds():
    files = each("train/a{n}f.jpg") | each("test/b{n}f.jpg") | {"sample_submission.csv": "id,cat,dog\nb1f,0.5,0.5\n"}
    return Layout(
        files | {"labels.csv": "id,breed\n" + lines("a{n}f,{animal}")}, records("train/a{n}f.jpg", label=animal)
    )


@layout
def numbers_and_labels_without_a_header():
    return Layout(each("{n}.png") | {"a.csv": lines("{n},{animal}")}, records("{n}.png", label=animal))


@layout
def skin_lesions_in_parts():
    pattern = "HAM_images_part_{}/ISIC_00{{n}}.jpg"
    table = "lesion_id,image_id,dx,dx_type,age,sex\n" + lines("HAM_{n},ISIC_00{n},{animal},histo,40.0,male")
    files = each(pattern.format(1), numbers=N[:5]) | each(pattern.format(2), numbers=N[5:])
    expected = [{"image": name, "label": animal(n)} for n, name in zip(N, files)]
    return Layout(files | {"HAM_metadata.csv": table}, expected)


@layout
def chest_films_with_bars():
    files = each("images_001/images/0{n}.png", numbers=N[:5]) | each("images_002/images/0{n}.png", numbers=N[5:])
    table = "Image Index,Finding Labels,Patient ID\n" + lines(lambda n: f"0{n}.png,{'|'.join(tags(n))},{n}")
    return Layout(files | {"Data_Entry.csv": table}, [{"image": name, "label": tags(n)} for n, name in zip(N, files)])


@layout
def satellite_tags_with_spaces():
    table = "image_name,tags\n" + lines(lambda n: f"train_{n},{' '.join(tags(n))}")
    files = each("train-jpg/train_{n}.jpg") | {"train_v2.csv": table}
    return Layout(files, records("train-jpg/train_{n}.jpg", label=tags))


@layout
def lists_of_labels_through_pandas():
    table = as_csv([("file", "labels"), *((f"{n}.png", tags(n)) for n in N)])
    return Layout(each("{n}.png") | {"a.csv": table}, records("{n}.png", label=tags))


@layout
def lists_of_labels_in_json():
    rows = as_lines({"file_name": f"{n}.png", "labels": tags(n)[: n % 3]} for n in N)
    return Layout(each("{n}.png") | {"metadata.jsonl": rows}, records("{n}.png", label=lambda n: tags(n)[: n % 3]))


@layout
def names_with_commas_and_spaces():
    def name(n):
        return ["tench, Tinca tinca", "hot dog", "dog", "red apple", "green apple"][n % 5]

    table = as_csv([("image", "label"), *((f"{n}.png", name(n)) for n in N)])
    return Layout(each("{n}.png") | {"a.csv": table}, records("{n}.png", label=name))


@layout
def face_attributes():
    table = "8\nclear haze water\n"
    table += lines(
        lambda n: f"00{n}.jpg " + " ".join(" 1" if t in tags(n) else "-1" for t in ("clear", "haze", "water"))
    )
    return Layout(each("img/00{n}.jpg") | {"list_attr.txt": table}, records("img/00{n}.jpg", label=tags))


@layout
def aircraft_lists_without_extensions():
    files = each("images/10{n}.jpg") | by_split("images_variant_{split}.txt", "10{n} Big {animal}")
    return Layout(files, records("images/10{n}.jpg", label="Big {animal}", split=split))


@layout
def lists_with_the_label_first():
    files = each("jpg/{n}.jpg") | by_split("{split}.txt", lambda n: f"{n % 2} jpg/{n}.jpg")
    return Layout(files, records("jpg/{n}.jpg", label=lambda n: str(n % 2), split=split))


@layout
def food_with_lists_of_stems():
    files = each("images/{animal}/10{n}.jpg") | by_split("meta/{split}.txt", "{animal}/10{n}")
    files["meta/classes.txt"] = files["meta/labels.txt"] = "cat\ndog\n"
    return Layout(files, records("images/{animal}/10{n}.jpg", label=animal, split=split))


@layout
def birds_with_a_numbered_list():
    files = each("images/{animal}/bird_{n}.jpg") | {"images.txt": lines("{n} {animal}/bird_{n}.jpg")}
    return Layout(files, records("images/{animal}/bird_{n}.jpg", label=animal))


@layout
def class_folders_with_a_table_about_the_photos():
    table = "file,lens\n" + lines(lambda n: f"{split(n)}/{animal(n)}/{n}.png,{'ab'[n > 4]}")
    files = each("{split}/{animal}/{n}.png") | {"metadata.csv": table}
    return Layout(files, records("{split}/{animal}/{n}.png", label=animal, split=split))


@layout
def nested_classes():
    def path(n):
        return ["fruit/apple/gala", "fruit/apple/fuji", "fruit/kiwi", "roots/beet"][n % 4]

    files = {f"{split(n)}/{path(n)}/{n}.png": PHOTO for n in N}
    return Layout(files, [{"image": name, "label": name.split("/")[-2]} for name in files])


@layout
def nested_classes_by_level():
    files = nested_classes().files
    return Layout(files, [{"image": name, "label": name.split("/")[1]} for name in files], settings={"class_level": 1})


@layout
def classes_with_a_folder_for_each_patient():
    return Layout(each("{animal}/patient{n}/a.png"), records("{animal}/patient{n}/a.png", label=animal))


@layout
def classes_in_parts():
    files = {f"part{n // 5}/{animal(n)}/{n}.png": PHOTO for n in N}
    return Layout(files, [{"image": name, "label": name.split("/")[1]} for name in files])


@layout
def faces_with_and_without_masks():
    files = each("mask/{n}.png") | each("bare/{n}.png")
    return Layout(files, [{"image": name, "label": name[:4], "mask": None} for name in files])


@layout
def detection_boxes_are_no_captions():
    files = each("images/{split}/{n}.jpg") | each("labels/{split}/{n}.txt", "0 0.5 0.5 0.1 0.1\n")
    return Layout(files, records("images/{split}/{n}.jpg", caption=lambda n: None), unused=("labels/train/*.txt",))


@layout
def label_studio_short_export():
    rows = [{"image": f"/data/upload/3/0a1b2c3d-{n}.png", "id": n, "choice": animal(n), "annotator": 1} for n in N]
    return Layout(each("images/{n}.png") | {"export.json": rows}, records("images/{n}.png", label=animal))


@layout
def label_studio_with_several_choices():
    def task(n):
        result = [{"from_name": "c", "type": "choices", "value": {"choices": tags(n)}}]
        skipped = {"was_cancelled": True, "result": [result[0] | {"value": {"choices": ["no"]}}]}
        return {
            "data": {"img": f"/data/local-files/?d=home/my%20pics/{n}.png"},
            "annotations": [{"result": result}, skipped],
        }

    return Layout(each("my pics/{n}.png") | {"p.json": list(map(task, N))}, records("my pics/{n}.png", label=tags))


# Masks


@layout
def pascal_voc():
    more = each("VOC/SegmentationObject/2007_{n}.png", MASK) | each("VOC/JPEGImages/2008_{n}.jpg", numbers=range(20))
    more |= by_split("VOC/ImageSets/Segmentation/{split}.txt", "2007_{n}") | each(
        "VOC/Annotations/2007_{n}.xml", "<a/>"
    )
    more |= {"VOC/ImageSets/Main/train.txt": lines("2008_{n}"), "VOC/ImageSets/Main/cat_val.txt": lines("2008_{n} -1")}
    more["VOC/ImageSets/Segmentation/trainval.txt"] = lines("2007_{n}")
    unused = ("SegmentationObject", "Annotations")
    return masked("VOC/JPEGImages/2007_{n}.jpg", "VOC/SegmentationClass/2007_{n}.png", more, unused, split=split)


@layout
def cityscapes():
    mask = "gtFine/{split}/ulm/ulm_00{n}_000019_gtFine_"
    more = each(mask + "color.png", MASK) | each(mask + "instanceIds.png", MASK)
    image = "leftImg8bit/{split}/ulm/ulm_00{n}_000019_leftImg8bit.png"
    return masked(image, mask + "labelIds.png", more, ("color", "instanceIds"), split=split)


@layout
def segnet_camvid():
    return masked("{split}/{n}.png", "{split}annot/{n}.png", split=split)


@layout
def kaggle_camvid():
    return masked("{split}/a{n}.png", "{split}_labels/a{n}_L.png", {"class_dict.csv": "name,r,g,b\nSky,0,0,0\n"})


@layout
def cars_with_gif_masks():
    return masked("train/car_0{n}.jpg", "train_masks/car_0{n}_mask.gif", each("test/other_0{n}.jpg"))


@layout
def roads_side_by_side():
    return masked("{split}/{n}_sat.jpg", "{split}/{n}_mask.png", split=split)


@layout
def polyps_with_jpeg_masks():
    return masked("images/cju{n}.jpg", "masks/cju{n}.jpg", label=lambda n: None)


@layout
def lesions_with_long_folder_names():
    return masked("ISIC_Task1_Training_Input/ISIC_{n}.jpg", "ISIC_Task1_Training_GroundTruth/ISIC_{n}_segmentation.png")


@layout
def a_folder_for_each_case():
    return masked("case{n}/image.png", "case{n}/mask.png")


@layout
def masks_by_prefix():
    return masked("img_{n}.png", "mask_{n}.png")


@layout
def masks_in_a_folder_of_any_name():
    return masked("images/{n}.jpg", "outlines/{n}.png")


@layout
def masks_that_differ_only_in_extension():
    return masked("{n}.jpg", "{n}.png")


@layout
def nnunet():
    return masked("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png", {"dataset.json": {"file_ending": ".png"}})


@layout
def ultrasound_with_classes_and_masks():
    return masked("{animal}/{animal} ({n}).png", "{animal}/{animal} ({n})_mask.png", label=animal)


@layout
def table_with_the_same_names_for_masks():
    return masked("images/{n}.png", "masks/{n}.png", {"a.csv": "mask,image\n" + lines("{n}.png,{n}.png")})


@layout
def list_of_image_and_mask():
    return masked("a/{n}.png", "b/{n}.png", by_split("{split}.txt", "a/{n}.png b/{n}.png"), split=split)


@layout
def table_with_a_named_mask_column():
    table = "scan,drawn,label\n" + lines("a/{n}.png,b/{n}.png,{animal}")
    return masked("a/{n}.png", "b/{n}.png", {"a.csv": table})._replace(settings={"mask_column": "drawn"})


@layout
def coco_outlines():
    images = [{"id": n, "file_name": f"{n}.png", "width": 24, "height": 20} for n in N]
    drawn = [{"id": n, "image_id": n, "category_id": 1, "segmentation": [[1, 1, 9 + n, 1, 9, 9]]} for n in N]
    document = {"images": images, "annotations": drawn, "categories": [{"id": 1, "name": "cat"}]}
    files = each("train2017/{n}.png") | {"annotations/instances_train2017.json": document}
    return Layout(files, records("train2017/{n}.png", mask=lambda n: True))


@layout
def labelme():
    def document(n):
        shapes = [{"label": "cat", "points": [[1, 1], [9 + n, 1], [9, 9]], "shape_type": "polygon"}]
        return {"shapes": shapes, "imagePath": f"{n}.png", "imageHeight": 20, "imageWidth": 24}

    return Layout(each("{n}.png") | each("{n}.json", document), records("{n}.png", mask=lambda n: True))


# Captions and questions


@layout
def captions_as_numpy_prints_them():
    table = as_csv([("image", "raw"), *((f"{n}.png", f'[{said(n)!r}\n "It\'s no {n}."]') for n in N)])
    expected = records("{n}.png", caption=said) + records("{n}.png", caption="It's no {n}.")
    return Layout(each("{n}.png") | {"a.csv": table}, expected)


@layout
def captions_after_a_space_with_commas():
    return Layout(each("{n}.png") | {"a.txt": lines(lambda n: f"{n}.png {said(n)}")}, records("{n}.png", caption=said))


@layout
def caption_template():
    files = each("{n}.png") | {"a.csv": "image,Kind,n\n" + lines("{n}.png,{animal},{n}")}
    settings = {"caption_template": "{{a}} {kind} {n}"}
    return Layout(files, records("{n}.png", caption="{{a}} {animal} {n}"), settings=settings)


@layout
def img2dataset_shards():
    about = json.dumps({"url": "https://example.org/a.jpg", "caption": "old", "key": "1", "status": "success"})
    members = each("00000{n}.jpg") | each("00000{n}.txt", said) | each("00000{n}.json", about)
    return Layout(
        {"00000.tar": shard(members), "00000.parquet": "PAR1", "00000_stats.json": {}}, records("", caption=said)
    )


@layout
def img2dataset_files():
    files = each("00000/{n}.jpg") | each("00000/{n}.txt", said) | each("00000/{n}.json", {"caption": "old"})
    return Layout(files | {"00000.parquet": "PAR1", "00000_stats.json": {}}, records("00000/{n}.jpg", caption=said))


@layout
def shard_with_depth_and_classes():
    members = each("{n}.depth.png") | each("{n}.jpg") | each("{n}.cls", lambda n: str(n % 2))
    return Layout({"a.tar": shard(members)}, records("", label=lambda n: str(n % 2)))


@layout
def shard_with_masks():
    return Layout({"a.tar": shard(each("{n}.mask.png", MASK) | each("{n}.rgb.jpg"))}, records("", mask=lambda n: True))


@layout
def shard_with_questions():
    members = each("{n}.png") | each("{n}.question.txt", asked) | each("{n}.answer.txt", animal)
    return Layout({"a.tar": shard(members)}, records("", question=asked, answer=animal))


@layout
def visual_genome_questions():
    sets = [{"id": n, "qas": [{"image_id": n, "qa_id": n, "question": asked(n), "answer": animal(n)}]} for n in N]
    return Layout(
        each("VG_100K/{n}.jpg") | {"qa.json": sets}, records("VG_100K/{n}.jpg", question=asked, answer=animal)
    )


@layout
def questions_and_answers_as_two_lists():
    rows = as_lines({"image": f"{n}.png", "questions": [asked(n), "Why?"], "answers": [animal(n), "so"]} for n in N)
    expected = records("{n}.png", question=asked, answer=animal) + records("{n}.png", question="Why?", answer="so")
    return Layout(each("{n}.png") | {"a.jsonl": rows}, expected)


@layout
def messages_with_parts():
    def chat(n):
        user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked(n)}]}
        return [user, {"role": "assistant", "content": [{"type": "text", "text": animal(n)}]}]

    rows = as_lines({"messages": chat(n), "images": [f"{n}.png"]} for n in N)
    return Layout(each("{n}.png") | {"a.jsonl": rows}, records("{n}.png", question=asked, answer=animal))


# Pairs of texts


def pairs(files, data=".", **settings):
    return Layout(files, records("", input=asked, target=said), data, settings)


@layout
def squad():
    def article(n):
        questions = [{"id": n, "question": asked(n), "answers": [{"text": animal(n), "answer_start": 2}]}]
        return {"title": "Pets", "paragraphs": [{"context": said(n), "qas": questions}]}

    expected = records("", input=lambda n: f"question: {asked(n)} context: {said(n)}", target=animal)
    return Layout({"a.json": {"version": "1.1", "data": list(map(article, N))}}, expected)


@layout
def dolly():
    rows = as_lines(
        {"instruction": asked(n), "context": said(n) * (n % 2), "response": "x", "category": "a"} for n in N
    )
    return Layout({"a.jsonl": rows}, records("", input=lambda n: asked(n) + f"\n\n{said(n)}" * (n % 2), target="x"))


@layout
def long_conversations():
    def chat(n):
        turns = zip(("human", "gpt") * 2, (asked(n), animal(n), "Sure?", "Yes."))
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    later = records("", input=lambda n: f"user: {asked(n)}\nassistant: {animal(n)}\nuser: Sure?", target="Yes.")
    return Layout({"a.json": list(map(chat, N))}, records("", input=asked, target=animal) + later)


@layout
def templates():
    table = as_csv([("q", "n", "a"), *((asked(n), "{n.__class__}", animal(n)) for n in N)])
    expected = records("", input=lambda n: f"{asked(n)} {{n.__class__}}", target="A {animal}.")
    return Layout({"a.csv": table}, expected, settings={"input_template": "{q} {n}", "target_template": "A {a}."})


@layout
def opennmt_files():
    files = by_split("src-{split}.txt", asked) | by_split("tgt-{split}.txt", said)
    return Layout(files, records("", input=asked, target=said, split=split))


@layout
def europarl():
    files = {"europarl.de-en.de.gz": gzip.compress(lines(said).encode()), "europarl.de-en.en": lines(asked)}
    return pairs(files | {"README.md": "Parallel text"}, input_column="en")


@layout
def the_target_comes_first():
    return pairs({"a.csv": as_csv([("headline", "body"), *((said(n), asked(n)) for n in N)])})


@layout
def pairs_as_lists():
    return pairs({"a.json": [[asked(n), said(n)] for n in N]})


@layout
def pairs_beside_a_logo():
    return pairs({"a.jsonl": as_lines({"input": asked(n), "target": said(n)} for n in N), "logo.png": PHOTO})


@layout
def compressed_parts():
    rows = [as_lines({"input": asked(n), "target": said(n)} for n in part).encode() for part in (N[:4], N[4:])]
    return pairs({"part-0.jsonl.xz": lzma.compress(rows[0]), "part-1.jsonl.xz": lzma.compress(rows[1])})


@layout
def compressed_pairs_without_a_header():
    return pairs({"a.tsv.bz2": bz2.compress(lines(lambda n: f"{asked(n)}\t{said(n)}").encode())}, "a.tsv.bz2")


@layout
def markdown_among_prose():
    table = (
        "# Pairs\n\nSome words.\n\ninput | target\n:-- | --:\n" + lines(lambda n: f"{asked(n)} | {said(n)}") + "\nEnd."
    )
    return pairs({"a.md": table}, "a.md")
