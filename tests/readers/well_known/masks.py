"""Images with masks."""

from tests.readers.well_known.making import (
    MASK,
    TRAIN,
    VAL,
    Layout,
    N,
    animal,
    by_split,
    each,
    layout,
    lines,
    masked,
    nothing,
    records,
    split,
)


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


@layout
def pets_with_trimaps():
    def line(n):
        return f"a{n} {n % 2 + 2} {n % 2 + 1} {n % 2 + 4}"

    lists = {"annotations/trainval.txt": lines(line, TRAIN), "annotations/val.txt": lines(line, VAL)}
    return masked("images/a{n}.jpg", "annotations/trimaps/a{n}.png", lists, ("column 2",), split=split)


@layout
def roboflow_masks():
    more = dict.fromkeys(("train/_classes.csv", "val/_classes.csv"), "Pixel Value, Class\n0, background\n1, cat\n")
    return masked("{split}/a_jpg.rf.1f{n}.jpg", "{split}/a_jpg.rf.1f{n}_mask.png", more, split=split)


@layout
def mmsegmentation():
    return masked("img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png", split=split)


@layout
def land_cover_by_region():
    return masked("{split}/{animal}/images_png/{n}.png", "{split}/{animal}/masks_png/{n}.png", split=split)


@layout
def roads_whose_validation_split_has_no_masks():
    table = "split,sat_image_path,mask_path\n" + lines("train,{n}_sat.jpg,{n}_mask.png") + lines("valid,v/{n}.jpg,")
    return masked("{n}_sat.jpg", "{n}_mask.png", each("v/{n}.jpg") | {"metadata.csv": table})


@layout
def run_lengths_are_no_captions():
    files = each("train/{n}.jpg") | {"train_masks.csv": "img,rle_mask\n" + lines("{n}.jpg,29 12 50 {n}")}
    return Layout(files, records("train/{n}.jpg", caption=nothing), unused=("save them as masks",))
