"""Pairs of texts."""

import bz2
import gzip
import lzma

from tests.readers.drawn import as_csv, as_lines
from tests.readers.well_known.making import (
    PHOTO,
    TRAIN,
    VAL,
    Layout,
    N,
    animal,
    asked,
    by_split,
    each,
    layout,
    lines,
    records,
    said,
    split,
    zipped,
)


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


@layout
def sentences_with_their_numbers():
    return pairs({"a.tsv": lines(lambda n: f"{n}\t{asked(n)}\t9{n}\t{said(n)}")})


@layout
def questions_with_a_passage_and_a_system_prompt():
    rows = as_lines({"system_prompt": "Be kind.", "question": asked(n), "passage": "x", "answer": said(n)} for n in N)
    return pairs({"a.jsonl": rows})._replace(unused=("'{system_prompt} {passage} {question}'",))


@layout
def questions_on_a_story():
    rows = [{"story": "x", "questions": [{"input_text": asked(n)}], "answers": [{"input_text": said(n)}]} for n in N]
    return pairs({"a.json": {"data": rows}})._replace(unused=("story",))


@layout
def conversations_with_parts():
    def chat(n):
        return [{"role": who, "parts": [{"text": text}]} for who, text in (("user", asked(n)), ("model", said(n)))]

    return pairs({"a.jsonl": as_lines({"contents": chat(n)} for n in N)})


@layout
def conversations_through_pandas():
    chats = ([{"role": "user", "content": asked(n)}, {"role": "assistant", "content": said(n)}] for n in N)
    return pairs({"a.csv": as_csv([("id", "messages"), *zip(N, chats)])})


@layout
def trainset_and_devset():
    parts = {"trainset.csv": TRAIN, "devset.csv": VAL}
    files = {name: as_csv([("ref", "mr"), *((said(n), asked(n)) for n in part)]) for name, part in parts.items()}
    return Layout(files, records("", input=asked, target=said, split=split))


@layout
def a_folder_for_each_language():
    return pairs(by_split("en/{split}.txt", asked) | by_split("de/{split}.txt", said), input_column="en")


@layout
def flores():
    return pairs({"eng_Latn.dev": lines(asked), "deu_Latn.dev": lines(said)}, target_column="deu_Latn")


@layout
def several_references():
    return pairs(
        {"a.src": lines(asked), "a.ref0": lines(animal), "a.ref1": lines(said)},
        input_column="src",
        target_column="ref1",
    )


@layout
def parallel_texts_of_no_split():
    files = {"train.src": lines(asked), "train.tgt": lines(said), "extra.src": "a\n", "extra.tgt": "b\n"}
    return pairs(files)._replace(unused=("extra.src",))


@layout
def a_file_for_each_article_and_summary():
    files = each("News Articles/{animal}/{n}.txt", lambda n: f"Title\n\n{asked(n)}\n")
    files |= each("Summaries/{animal}/{n}.txt", said)
    return Layout(files, records("", input=lambda n: f"Title\n\n{asked(n)}", target=said))


@layout
def zstandard():
    import pyarrow

    rows = as_lines({"input": asked(n), "target": said(n)} for n in N).encode()
    return pairs({"a.jsonl.zst": pyarrow.compress(rows, "zstd", asbytes=True)})


@layout
def a_table_beside_its_archive():
    rows = as_lines({"input": asked(n), "target": said(n)} for n in N)
    return pairs({"train.jsonl": rows, "train.jsonl.zip": zipped({"train.jsonl": rows})})


@layout
def a_conversation_on_each_line():
    chats = ([{"role": "user", "content": asked(n)}, {"role": "assistant", "content": said(n)}] for n in N)
    return pairs({"a.jsonl": as_lines(chats)})


@layout
def a_list_on_each_line():
    return pairs({"a.jsonl": as_lines([asked(n), said(n)] for n in N)})


@layout
def conversations_without_speakers():
    return pairs({"a.jsonl": as_lines({"conversations": [asked(n), said(n)], "source": "a forum"} for n in N)})


@layout
def a_pair_with_its_history():
    history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    rows = as_lines({"prompt": asked(n), "response": said(n), "history": history} for n in N)
    return pairs({"a.jsonl": rows})._replace(unused=("history",))


@layout
def instructions_with_instances():
    rows = as_lines({"instruction": asked(n), "instances": [{"input": "", "output": said(n)}]} for n in N)
    return pairs({"a.jsonl": rows})


@layout
def one_of_two_parallel_files():
    return pairs({"train.en": lines(asked), "train.de": lines(said)}, "train.en")


@layout
def pairs_for_a_word_aligner():
    return pairs({"a.txt": lines(lambda n: f"{asked(n)} ||| {said(n)}")})


@layout
def the_shortest_pair_comes_first():
    made = pairs({"a.txt": "Go.\tVe.\n" + lines(lambda n: f"{asked(n)}\t{said(n)}")})
    return made._replace(records=[{"input": "Go.", "target": "Ve."}, *made.records])


@layout
def classes_before_their_texts():
    return Layout({"a.tsv": lines(lambda n: f"{animal(n)}\t{said(n)}")}, records("", input=said, target=animal))


@layout
def numbered_rows_next_to_numbered_images():
    table = as_csv([("id", "article", "abstract"), *((n, asked(n), said(n)) for n in N)])
    return pairs({"papers/a.csv": table} | each("images/{n}.png"), "papers/a.csv")


@layout
def a_column_for_each_choice():
    rows = as_lines({"question": asked(n), "A": "cat", "B": "dog", "C": "fox", "answer": said(n)} for n in N)
    return pairs({"a.jsonl": rows})._replace(unused=("'{A} {B} {C} {question}'",))


@layout
def preferences():
    return pairs(
        {"a.jsonl": as_lines({"prompt": asked(n), "chosen": said(n), "rejected": "I do not know."} for n in N)}
    )


@layout
def calls_of_tools():
    def chat(n):
        return [{"role": "user", "content": asked(n)}, {"role": "assistant", "content": None, "tool_calls": [{"n": n}]}]

    expected = records("", input=asked, target=lambda n: f'[{{"n": {n}}}]')
    return Layout({"a.jsonl": as_lines({"messages": chat(n)} for n in N)}, expected)
