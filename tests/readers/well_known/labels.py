"""Images with labels."""

import json

from tests.readers.drawn import as_csv, as_lines
from tests.readers.well_known.making import (
    PHOTO,
    TRAIN,
    VAL,
    Layout,
    N,
    animal,
    by_split,
    each,
    layout,
    lines,
    nothing,
    number,
    records,
    shard,
    split,
    tables,
    tags,
    zipped,
)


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


@layout
def tiny_imagenet():
    files = each("train/{animal}/images/{n}.JPEG", numbers=TRAIN) | each("val/images/val_{n}.JPEG", numbers=VAL)
    expected = [{"image": name, "label": animal(n), "split": split(n)} for n, name in zip(N, files)]
    files["val/val_annotations.txt"] = lines("val_{n}.JPEG\t{animal}\t0\t1\t9\t9", VAL)
    files["train/cat/cat_boxes.txt"] = lines("{n}.JPEG\t0\t1\t9\t9", TRAIN[1::2])
    return Layout(files | each("test/images/test_{n}.JPEG") | {"wnids.txt": "cat\ndog\n"}, expected, unused=("boxes",))


@layout
def birds_with_splits_by_number():
    birds = birds_with_a_numbered_list()
    files = birds.files | {"train_test_split.txt": lines(lambda n: f"{n} {int(n in TRAIN)}")}
    return Layout(files, birds.records, unused=("train_test_split.txt",))


@layout
def retinas_by_code():
    files = each("train_images/a{n}.png") | each("test_images/b{n}.png") | {"test.csv": "id_code\n" + lines("b{n}")}
    files["train.csv"] = "id_code,diagnosis\n" + lines("a{n},{animal}")
    return Layout(files, records("train_images/a{n}.png", label=animal))


@layout
def signs_with_a_table_in_each_class():
    files = each("{animal}/{n}.ppm")
    for k in (0, 1):
        files[f"{animal(k)}/GT-{k}.csv"] = "Filename;Width;Roi.X1;ClassId\n" + lines(
            f"{{n}}.ppm;24;5;{k}", N[1 - k :: 2]
        )
    return Layout(files, records("{animal}/{n}.ppm", label=number))


@layout
def findings_with_the_download_in_their_paths():
    def line(n):
        return f"CheXpert/{split(n)}/patient{n}/view.jpg,Male," + ["1.0,,0.0", ",1.0,-1.0", ",1.0,1.0"][n % 3]

    files = each("{split}/patient{n}/view.jpg") | tables("{split}.csv", "Path,Sex,None,Edema,Fracture", line)
    labels = [["None"], ["Edema"], ["Edema", "Fracture"]]
    expected = records("{split}/patient{n}/view.jpg", label=lambda n: labels[n % 3], split=split)
    return Layout(files, expected, said="hold -1 beside 0 and 1")


@layout
def columns_of_0_and_1_beside_class_folders():
    table = "file,dark,wet\n" + lines(lambda n: f"{animal(n)}/{n}.png,{n % 2},1")
    expected = records("{animal}/{n}.png", label=animal)
    return Layout(each("{animal}/{n}.png") | {"a.csv": table}, expected, unused=("--data.label_column dark,wet",))


@layout
def columns_of_0_and_1_by_name():
    expected = records("{animal}/{n}.png", label=lambda n: ["dark", "wet"][1 - n % 2 :])
    return Layout(columns_of_0_and_1_beside_class_folders().files, expected, settings={"label_column": "dark, wet"})


@layout
def textures_in_folds():
    files = each("images/{animal}/{n}.jpg") | by_split("labels/{split}1.txt", "{animal}/{n}.jpg")
    files |= {"labels/train2.txt": files["labels/val1.txt"], "labels/val2.txt": files["labels/train1.txt"]}
    return Layout(files, records("images/{animal}/{n}.jpg", label=animal, split=split), unused=("train2.txt",))


@layout
def places_with_a_flat_validation_folder():
    files = each("data/a/{animal}/{n}.jpg", numbers=TRAIN) | each("val_256/P_{n}.jpg", numbers=VAL)
    expected = [{"image": name, "label": number(n), "split": split(n)} for n, name in zip(N, files)]
    files["places_train.txt"] = lines(lambda n: f"/a/{animal(n)}/{n}.jpg {n % 2}", TRAIN)
    return Layout(files | {"places_val.txt": lines(lambda n: f"P_{n}.jpg {n % 2}", VAL)}, expected)


@layout
def species_in_coco_form():
    document = {
        "images": [{"id": n, "file_name": f"images/{n}.jpg"} for n in N],
        "annotations": [{"image_id": n, "category_id": n % 2} for n in N],
        "categories": [{"id": k, "name": animal(k)} for k in (0, 1)],
    }
    return Layout(each("images/{n}.jpg") | {"train.json": document}, records("images/{n}.jpg", label=animal))


@layout
def labels_by_stem_in_json():
    return Layout(each("a{n}.jpg") | {"a.json": each("a{n}", animal)}, records("a{n}.jpg", label=animal))


@layout
def images_by_class_in_json():
    document = {animal(k): [f"x/a{n}" for n in N[1 - k :: 2]] for k in (0, 1)}
    return Layout(each("images/x/a{n}.jpg") | {"train.json": document}, records("images/x/a{n}.jpg", label=animal))


@layout
def fiftyone_export():
    document = {"classes": ["cat", "dog"], "labels": each("a{n}", lambda n: n % 2)}
    return Layout(each("data/a{n}.jpg") | {"labels.json": document}, records("data/a{n}.jpg", label=animal))


@layout
def stylegan_labels():
    files = each("00/{n}.png") | {"dataset.json": {"labels": [[f"00/{n}.png", n % 2] for n in N]}}
    return Layout(files, records("00/{n}.png", label=number))


@layout
def lists_for_each_split_in_json():
    document = {split(part[0]): [[f"{n}.jpg", n % 2, animal(n)] for n in part] for part in (TRAIN, VAL)}
    return Layout(each("images/{n}.jpg") | {"a.json": document}, records("images/{n}.jpg", label=animal, split=split))


@layout
def splits_and_labels_without_a_header():
    files = each("{n}.jpg") | {"all.csv": lines("{split},{n}.jpg,{animal}").replace("val", "VALIDATION")}
    return Layout(files, records("{n}.jpg", label=animal, split=split))


@layout
def mxnet_lists():
    files = each("img/{n}.jpg") | by_split("{split}.lst", lambda n: f"{n}\t{n % 2}\timg/{n}.jpg")
    return Layout(files, records("img/{n}.jpg", label=number, split=split))


@layout
def fastai_table():
    table = "name,label,is_valid\n" + lines(lambda n: f"{n}.jpg,{animal(n)},{n in VAL}")
    return Layout(each("{n}.jpg") | {"labels.csv": table}, records("{n}.jpg", label=animal, split=split))


@layout
def splits_in_a_column_of_another_name():
    table = "filepaths,labels,data set\n" + lines("{n}.jpg,{animal},{split}")
    return Layout(each("{n}.jpg") | {"birds.csv": table}, records("{n}.jpg", label=animal, split=split))


@layout
def data_that_was_divided_anew():
    files = tables("{split}.csv", "image,label,origin", lambda n: f"{n}.jpg,{animal(n)},{split(9 - n)}")
    return Layout(each("{n}.jpg") | files, records("{n}.jpg", label=animal, split=split))


@layout
def one_table_over_folders_of_splits():
    files = each("{split}/{n}.jpg") | {"labels.csv": "image,label\n" + lines("{split}/{n}.jpg,{animal}")}
    return Layout(files, records("{split}/{n}.jpg", label=animal, split=split))


@layout
def splits_in_a_table_of_their_own():
    files = {"a.csv": "image,label\n" + lines("{n}.jpg,{animal}"), "b.csv": "image,split\n" + lines("{n}.jpg,{split}")}
    return Layout(each("{n}.jpg") | files, records("{n}.jpg", label=animal, split=split))


@layout
def faces_with_numbered_partitions():
    files = {"list_eval_partition.csv": "image_id,partition\n" + lines(lambda n: f"{n}.jpg,{int(n in VAL)}")}
    files["list_attr.csv"] = "image_id,cat,dog\n" + lines(lambda n: f"{n}.jpg,{1 - n % 2 * 2},{n % 2 * 2 - 1}")
    return Layout(each("img/{n}.jpg") | files, records("img/{n}.jpg", label=animal), unused=("partition",))


@layout
def classes_in_each_domain():
    files = each("art/{animal}/{n}.jpg") | each("sketch/{animal}/{n}.jpg")
    return Layout(files, [{"image": name, "label": name.split("/")[0]} for name in files], said="class_level 2")


@layout
def label_studio_as_csv():
    def cell(n):
        return json.dumps({"choices": tags(n)}) if tags(n)[1:] else tags(n)[0]

    table = as_csv([("annotator", "choice", "image"), *((1, cell(n), f"/data/upload/1/0a1b2c3d-{n}.png") for n in N)])
    return Layout(each("images/{n}.png") | {"project.csv": table}, records("images/{n}.png", label=tags))


@layout
def zipped_labels():
    files = each("{n}.jpg") | {"labels.csv.zip": zipped({"labels.csv": "image,label\n" + lines("{n}.jpg,{animal}")})}
    return Layout(files, records("{n}.jpg", label=animal))


@layout
def labels_in_forms_that_are_not_read():
    files = each("{n}.jpg") | each("{n}.tags", animal) | each("{n}.xmp", "") | {"labels.yaml": ""}
    return Layout(files, records("{n}.jpg", label=nothing), unused=("9 files",))


def tagged(files, label=tags):
    return Layout(each("{n}.png") | files, records("{n}.png", label=label))


def marks(n, yes=1, no=0):
    return {tag: yes if tag in tags(n) else no for tag in ("clear", "haze", "water")}


def positions(n):
    return [str(at) for at, mark in enumerate(marks(n).values()) if mark]


@layout
def crosses_in_a_column_for_each_label():
    return tagged({"a.csv": as_csv([("file", *marks(1)), *((f"{n}.png", *marks(n, "x", "").values()) for n in N)])})


@layout
def numbered_columns_of_labels():
    return tagged({"a.csv": as_csv([("file", "label_1", "label_2"), *((f"{n}.png", *[*tags(n), ""][:2]) for n in N)])})


@layout
def an_object_of_0_and_1():
    return tagged({"a.json": [{"image": f"{n}.png", "labels": marks(n)} for n in N]})


@layout
def a_vector_of_0_and_1():
    return tagged({"a.json": [{"image": f"{n}.png", "label": list(marks(n).values())} for n in N]}, positions)


@layout
def a_vector_as_numpy_prints_it():
    table = "image,label\n" + lines(lambda n: f"{n}.png,[{' '.join(marks(n, '1.', '0.').values())}]")
    return tagged({"a.csv": table}, positions)


@layout
def grades_beside_columns_of_0_and_1():
    table = "image,dr_grade,edema,gradable\n" + lines(lambda n: f"{n}.png,{n % 3},{n % 2},1")
    return tagged({"a.csv": table}, lambda n: ["edema", "gradable"][1 - n % 2 :])._replace(unused=("dr_grade",))


@layout
def class_numbers_with_a_map_to_their_names():
    table = "image_id,label\n" + lines(lambda n: f"{n}.png,{n % 2}")
    return tagged({"train.csv": table, "label_num_to_disease_map.json": {"0": "Blight", "1": "Streak"}}, number)


@layout
def a_list_for_each_class():
    lists = {"cat.txt": lines("{n}.png", N[1::2]), "dog.txt": lines("{n}.png", N[::2])}
    return tagged(lists, nothing)._replace(unused=("cat.txt",))


@layout
def a_table_of_an_unknown_kind():
    return tagged({"index.dat": lines("{n}.png {animal}")}, nothing)._replace(unused=("index.dat",))


@layout
def numbered_class_folders_with_a_list():
    table = "path,is_valid\n" + lines(lambda n: f"n0{n % 2}/{n}.png,{n in VAL}")
    expected = [{"image": f"n0{n % 2}/{n}.png", "label": f"n0{n % 2}", "split": split(n)} for n in N]
    return Layout({row["image"]: PHOTO for row in expected} | {"a.csv": table}, expected)


@layout
def splits_unpacked_into_their_own_names():
    pattern = "seg_{split}/seg_{split}/{animal}/{n}.jpg"
    return Layout(each(pattern), records(pattern, label=animal, split=split))


@layout
def trains_among_the_classes():
    files = each("{split}/train/{n}.jpg") | each("{split}/bus/{n}.jpg")
    return Layout(files, [{"image": name, "label": name.split("/")[1]} for name in files])


@layout
def tables_in_a_folder_of_ground_truth():
    files, expected = {}, []
    for name, part, shift in (("Training", TRAIN, 0), ("Validation", VAL, 6)):
        rows = {f"1. Images/a. {name} Set/R_{n - shift}.jpg": animal(n) for n in part}
        table = "Image name,label\n" + lines(lambda n: f"R_{n - shift},{animal(n)}", part)  # noqa: B023
        files |= dict.fromkeys(rows, PHOTO) | {f"2. Groundtruths/{name} Labels.csv": table}
        expected += [{"image": image, "label": label, "split": split(part[0])} for image, label in rows.items()]
    return Layout(files, expected)


@layout
def the_rest_of_the_images_in_a_folder_of_any_name():
    files = each("images/{n}.jpg", numbers=TRAIN) | each("extra/{n}.jpg", numbers=VAL)
    expected = records("images/{n}.jpg", TRAIN, label=animal) + records("extra/{n}.jpg", VAL, label=animal)
    return Layout(files | {"a.csv": "image,label\n" + lines("{n}.jpg,{animal}")}, expected)


@layout
def the_same_names_in_each_folder_that_a_column_names():
    expected = [{"image": f"{animal(n)}/{(n + 1) // 2}.jpg", "label": animal(n)} for n in N]
    table = "filename,label\n" + lines(lambda n: f"{(n + 1) // 2}.jpg,{animal(n)}")
    return Layout({row["image"]: PHOTO for row in expected} | {"a.csv": table}, expected)


@layout
def images_that_were_converted_since():
    return tagged({"a.csv": "image,label\n" + lines("{n}.jpg,{animal}")}, animal)


def tasks(address, kind, value, key="annotations"):
    def task(n):
        result = {"type": kind, "from_name": "a", "value": {kind: value(n)}}
        return {"id": n, "data": {"image": f"{address}{n}.png"}, key: [{"result": [result]}]}

    return {"result.json": list(map(task, N))}


@layout
def label_studio_of_old_on_a_bucket():
    return tagged(tasks("s3://bucket/photos/", "choices", tags, "completions"))


@layout
def label_studio_outlines():
    return tagged(tasks("/data/upload/1/", "polygonlabels", tags), nothing)._replace(unused=("polygonlabels",))


@layout
def shard_with_lists_of_labels():
    members = each("{n}.jpg") | each("{n}.labels.json", lambda n: json.dumps(tags(n)))
    return Layout({"a.tar": shard(members)}, records("", label=tags))


@layout
def class_folders_with_checksums():
    files = {"md5sums.txt": lines("0123456789abcdef  {animal}/{n}.png"), "urls.txt": lines("https://a.org/{n}.png")}
    return Layout(each("{animal}/{n}.png") | files, records("{animal}/{n}.png", label=animal))


@layout
def a_list_of_stems_by_its_path():
    files = each("images/a{n}.jpg") | {"train.txt": lines("a{n} {animal}")}
    return Layout(files, records("images/a{n}.jpg", label=animal), "train.txt")


@layout
def labels_that_elsewhere_only_describe():
    return tagged({"labels.csv": "image,gender\n" + lines("{n}.png,{animal}")}, animal)


@layout
def a_line_for_each_image_without_its_name():
    return tagged({"y.txt": lines("{animal}")}, nothing)._replace(unused=("y.txt",))


@layout
def ids_that_became_floats():
    return tagged({"a.csv": "id,label\n" + lines("{n}.0,{animal}")}, animal)
