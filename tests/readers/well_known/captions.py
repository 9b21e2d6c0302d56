"""Images with captions, or with questions and answers."""

import base64
import gzip
import io
import json

from tests.readers.drawn import as_csv, as_lines
from tests.readers.well_known.making import (
    MASK,
    PHOTO,
    Layout,
    N,
    animal,
    asked,
    each,
    encoded,
    layout,
    lines,
    nothing,
    number,
    records,
    said,
    shard,
)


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


@layout
def captions_by_stem_in_json():
    files = each("a{n}.png") | {"meta.json": each("a{n}", lambda n: {"caption": said(n), "tags": "a, b"})}
    return Layout(files, records("a{n}.png", caption=said))


@layout
def caption_files_beside_cached_features():
    return Layout(each("{n}.png") | each("{n}.txt", said) | each("{n}.npz", ""), records("{n}.png", caption=said))


@layout
def questions_keyed_by_number():
    document = each("{n}", lambda n: {"imageId": str(9 - n), "question": asked(9 - n), "answer": animal(9 - n)})
    files = each("images/{n}.jpg") | {"questions.json": document}
    return Layout(files, records("images/{n}.jpg", question=asked, answer=animal))


@layout
def questions_with_choices():
    rows = as_lines({"image": f"{n}.png", "question": asked(n), "choices": ["cat", "dog"], "answer": n % 2} for n in N)
    return Layout(each("{n}.png") | {"a.jsonl": rows}, records("{n}.png", answer=number), unused=("choices",))


@layout
def shard_with_masks_as_arrays():
    members = each("{n}.jpg") | each("{n}.mask.npy", "") | each("{n}.clip.npy", "")
    return Layout({"a.tar": shard(members)}, records("", mask=nothing), unused=("mask.npy",))


def questioned(files):
    return Layout(each("a{n}.png") | files, records("a{n}.png", question=asked, answer=animal))


@layout
def captions_with_bars_between_them():
    table = as_csv([("image", "captions"), *((f"{n}.png", f"{said(n)} | It is number {n}.") for n in N)])
    expected = records("{n}.png", caption=said) + records("{n}.png", caption="It is number {n}.")
    return Layout(each("{n}.png") | {"a.csv": table}, expected)


@layout
def one_caption_with_a_bar():
    table = "image,caption\n" + lines("{n}.png,A {animal} sits here | By Ann Lee")
    expected = records("{n}.png", caption="A {animal} sits here | By Ann Lee")
    return Layout(each("{n}.png") | {"a.csv": table}, expected, said='call the column "captions"')


@layout
def questions_without_a_header():
    return questioned({"pairs.txt": lines(lambda n: f"a{n}|{asked(n)}|{animal(n)}")})


@layout
def numbered_questions():
    table = "image,question_1,answer_1,question_2,answer_2\n" + lines(lambda n: f"a{n}.png,,,{asked(n)},{animal(n)}")
    return questioned({"a.csv": table})


@layout
def instructions_about_images():
    rows = as_lines({"image": f"a{n}.png", "instruction": asked(n), "output": animal(n)} for n in N)
    return questioned({"a.jsonlines": rows})


@layout
def questions_by_stem_with_addresses():
    def row(n):
        return {"imageURL": f"https://example.org/{n}.jpg", "questions": [asked(n)], "answers": [animal(n)]}

    return questioned({"a.json": each("a{n}", row)})


def chats(content):
    turns = ([{"role": "user", "content": content(n)}, {"role": "assistant", "content": animal(n)}] for n in N)
    return {"a.jsonl": as_lines({"messages": chat} for chat in turns)}


@layout
def messages_with_image_addresses():
    return questioned(chats(lambda n: [{"image_url": {"url": f"a{n}.png"}}, {"text": asked(n)}]))


@layout
def messages_that_hold_their_images():
    def content(n):
        address = "data:image/png;base64," + base64.b64encode(encoded(f"{n}.png", PHOTO)).decode()
        return [{"image_url": {"url": address}}, {"text": asked(n)}]

    return Layout(chats(content), records("", image=lambda n: True, question=asked, answer=animal))


@layout
def messages_with_paths_in_their_text():
    return questioned(chats(lambda n: f"Picture 1: <img>a{n}.png</img>\n{asked(n)}"))


@layout
def shard_with_compressed_members():
    members = each("{n}.jpg") | each("{n}.txt.gz", lambda n: gzip.compress(said(n).encode()))
    return Layout({"a.tar": shard(members | each("{n}.class", number))}, records("", caption=said, label=number))


@layout
def img2dataset_parquet():
    import pyarrow.parquet

    rows = [{"caption": said(n), "url": "https://example.org/a.jpg", "jpg": encoded(f"{n}.jpg", PHOTO)} for n in N]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table := io.BytesIO())
    return Layout({"00000.parquet": table.getvalue(), "00000_stats.json": {}}, records("", caption=said))


@layout
def captions_from_class_folders():
    expected = records("{animal}/{n}.png", caption="a photo of a {animal}")
    return Layout(each("{animal}/{n}.png"), expected, settings={"caption_template": "a photo of a {label}"})


@layout
def questions_with_their_choices_by_template():
    expected = records("{n}.png", question=lambda n: f"{asked(n)} cat, dog", answer=number)
    return Layout(questions_with_choices().files, expected, settings={"input_template": "{question} {choices}"})
