import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import burnish
from burnish.cli import main
from burnish.config.resolve import resolve
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.planning.budget import Budget
from burnish.readers import check_data
from burnish.recipes.seq2seq.recipe import Seq2SeqRecipe
from tests.models.tiny_text import save_tiny_model, t5_tokenizer
from tests.recipes.seq2seq import tiny
from tests.recipes.seq2seq.tiny import bare_generate

LAPTOP = Path(__file__).parents[3] / "examples" / "t5_laptop.yaml"


def planned(data, seconds_left=None, preset="tiny", config=None, **overrides):
    settings = resolve("seq2seq", preset, config, {"data.path": str(data), **overrides})
    recipe = Seq2SeqRecipe(
        settings, check_data(settings.data, settings.seed), Machine(torch.device("cpu"), settings.train.precision)
    )
    return recipe, recipe.plan(seconds_left)


def examples(run, which="after"):
    return json.loads((run.path / "evaluations" / run.summary["evaluations"][which]).read_text())["examples"]


@pytest.fixture(scope="module")
def sql_run(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sql"), tiny.rows()
    lost = {"input": "wrecks with age over 2", "target": "SELECT name FROM wrecks", "db_id": "absent"}
    val = tiny.write_rows(folder / "val.jsonl", [*rows[::4], {**rows[0], "target": "SELECT 'boats 0'"}, lost])
    settings = {"eval.databases": str(tiny.write_databases(folder / "databases")), "text.prefix": "to SQL:"}
    train = tiny.write_rows(folder / "train.jsonl", [row for row in rows if row not in rows[::4]])
    return burnish.train(train, folder / "run", val=val, preset="tiny", max_steps=120, settings=settings)


def test_it_learns_sql_and_says_what_it_skipped(sql_run):
    summary = sql_run.summary
    assert (summary["metric"], summary["verdict"], summary["verified"]) == ("execution_accuracy", "better", True)
    assert summary["before"]["execution_accuracy"] == 0
    assert summary["after"]["execution_accuracy"] >= 70 and summary["last"]["execution_accuracy"] >= 70
    assert any("over 10 queries; 1 were skipped" in note and "absent" in note for note in summary["notes"])
    first, *_, lost = examples(sql_run)
    assert first["references"] == ["SELECT name FROM boats WHERE age < 2", "SELECT 'boats 0'"]
    assert lost["score"] is None


def test_a_run_resumes_with_its_databases_moved_but_not_with_others(sql_run, tmp_path):
    run, moved = shutil.copytree(sql_run.path, tmp_path / "run"), tiny.write_databases(tmp_path / "moved")
    shutil.rmtree(run / "release")
    shutil.copy(moved / "harbour.sqlite", moved / "unrelated.sqlite")
    other = tiny.write_databases(tmp_path / "other")
    with closing(sqlite3.connect(other / "harbour.sqlite")) as database, database:
        database.execute("UPDATE boats SET age = age + 1")
    with pytest.raises(InputError, match="database harbour: was"):
        burnish.resume(run, settings={"eval.databases": str(other)})
    resumed = burnish.resume(run, settings={"eval.databases": str(moved)})
    assert resumed.config["eval"]["databases"] == str(moved)
    assert resumed.summary["after"] == sql_run.summary["after"]


def test_evaluation_generate_and_the_bare_release_agree(sql_run):
    inputs, predictions = zip(*((example["input"], example["prediction"]) for example in examples(sql_run)))
    model = burnish.load(sql_run.path)
    assert model.codec.prefix == "to SQL: "
    assert model.generate(inputs) == bare_generate(sql_run.path / "release", inputs) == list(predictions)
    assert model.generate(inputs[0]) == predictions[0]
    assert burnish.evaluate(sql_run.path, sql_run.path.parent / "val.jsonl") == sql_run.summary["after"]


@pytest.mark.parametrize(
    ("names", "inputs"), [(["train"], 9), (["train", "val"], 5), (["train", "val", "test"], 3), (["val", "test"], 3)]
)
def test_eval_scores_the_last_of_the_datas_splits(sql_run, tmp_path, capsys, names, inputs):
    parts = {"train": slice(0, 9), "val": slice(9, 14), "test": slice(14, 17)}
    files = [tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.rows()[parts[name]]) for name in names]
    burnish.evaluate(sql_run.path, tmp_path if len(files) > 1 else files[0])
    told = capsys.readouterr().err
    assert f"{inputs} inputs with" in told and ("split is scored" in told) == (len(files) > 1)


def test_eval_takes_the_runs_columns_and_databases_where_they_fit(sql_run, tmp_path):
    run = shutil.copytree(sql_run.path, tmp_path / "run")
    config = sql_run.config
    config["data"] |= {"input_column": "asked", "target_column": "sql"}
    (run / "config.yaml").write_text(json.dumps(config))
    usual = [{"input": row["input"], "target": row["target"]} for row in tiny.rows()[:4]]
    own = [{"input": row["input"], "target": "a decoy", "sql": row["target"]} for row in usual]
    found, expected = (burnish.evaluate(run, tiny.write_rows(tmp_path / "pairs.jsonl", rows)) for rows in (own, usual))
    assert found == expected and found["chrf"] > 50 and "execution_accuracy" not in found


def test_generate_and_eval_build_inputs_by_the_runs_template(sql_run, tmp_path, capsys):
    run, config = shutil.copytree(sql_run.path, tmp_path / "run"), sql_run.config
    config["data"]["input_template"] = "{first} {question}"
    (run / "config.yaml").write_text(json.dumps(config))
    usual = [{"input": row["input"], "target": row["target"]} for row in tiny.rows()[:3]]
    own = [dict(zip(("first", "question", "target"), (*row["input"].split(" ", 1), row["target"]))) for row in usual]
    expected = burnish.evaluate(run, tiny.write_rows(tmp_path / "a.jsonl", usual))
    assert burnish.evaluate(run, table := tiny.write_rows(tmp_path / "b.jsonl", own)) == expected
    capsys.readouterr()
    for model, flags in ((run, []), (sql_run.path, ["--data.input_template", "{first} {question}"])):
        assert main(["generate", str(model), str(table), "--json", *flags]) == 0
        assert [json.loads(line)["input"] for line in capsys.readouterr().out.splitlines()] == [
            r["input"] for r in usual
        ]
    assert main(["generate", str(run), str(tiny.write_rows(tmp_path / "c.jsonl", [{"question": "boats"}]))]) == 0
    assert 'no column "first"' in capsys.readouterr().err


def test_eval_obeys_limits_on_length_and_can_do_without_databases(sql_run, capsys):
    settings = {"text.max_input_tokens": 4, "text.max_new_tokens": 2, "eval.databases": ""}
    found = burnish.evaluate(sql_run.path, sql_run.path.parent / "val.jsonl", settings=settings)
    told = capsys.readouterr().err
    assert "cut to 4 tokens" in told and "not ended after 2 tokens" in told and "execution_accuracy" not in found


def test_generate_keeps_blank_lines_and_takes_a_column(sql_run, tmp_path, capsys):
    first, second = examples(sql_run)[:2]
    (tmp_path / "a.txt").write_text(f"{first['input']}\n \n{second['input']}\n")
    (tmp_path / "a.csv").write_text(f"mr,ref\n{second['input']},other\n")
    assert main(["generate", str(sql_run.path), str(tmp_path / "a.txt")]) == 0
    assert capsys.readouterr().out.splitlines() == [first["prediction"], "", second["prediction"]]
    assert main(["generate", str(sql_run.path), str(tmp_path / "a.csv"), "--data.input_column", "mr"]) == 0
    assert capsys.readouterr().out.splitlines() == [second["prediction"]]


@pytest.mark.parametrize(("limit", "least", "most"), [(40, 41, 70), (512, 513, 550), (100_000, 513, 550)])
def test_the_long_probe_passes_a_usual_limit_and_is_bounded(tmp_path, limit, least, most):
    recipe, _ = planned(tiny.write_data(tmp_path), **{"text.max_input_tokens": limit})
    assert least <= max(map(len, recipe.codec.inputs(recipe.package().texts))) <= most


def test_generate_warns_of_an_input_that_it_cuts(sql_run, capsys):
    burnish.load(sql_run.path).generate(["boats", "boats " * 600])
    assert "1 of 2 inputs were cut" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "change", "failing"),
    [
        ("generation_config.json", {"max_new_tokens": 3}, "generated_text"),
        ("config.json", {"prefix": ""}, "input_ids"),
        ("config.json", {"layer_norm_epsilon": 0.01}, "logits"),
        ("tokenizer_config.json", {"model_max_length": 100}, "input_ids"),
        ("tokenizer_config.json", {"model_max_length": 100_000}, "truncation"),
    ],
)
def test_verification_notices_an_edited_release(sql_run, tmp_path, file, change, failing):
    edited = shutil.copytree(sql_run.path / "release", tmp_path / "release") / file
    edited.write_text(json.dumps({**json.loads(edited.read_text()), **change}))
    assert failing in [row.name for row in burnish.verify(edited.parent).rows if not row.passed]


def test_long_awkward_targets_come_back_whole(tmp_path):
    words = ['{"a":', "1}", "x", "<", "3", "río", "!=", ",", "\\", "."]
    rows = [
        {"input": f"case {case}", "target": " ".join(f"{word}{case}{lap}" for lap in range(6) for word in words)}
        for case in range(4)
    ]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    run = burnish.train(
        data, tmp_path / "run", val=data, preset="tiny", max_steps=60, settings={"data.keep_overlap": True}
    )
    assert run.summary["after"]["exact_match"] == 100
    assert bare_generate(run.path / "release", [row["input"] for row in rows]) == [row["target"] for row in rows]


@pytest.mark.parametrize(("kind", "beams"), [("flan", 1), ("bart", 2)])
def test_other_models_train_and_are_released(tmp_path, kind, beams):
    rows = [{**row, "target": row["target"][-8:] + " {ñ} \\~"} for row in tiny.rows()]  # more than T5's spare rows
    run = burnish.train(
        tiny.write_rows(tmp_path / "pairs.jsonl", rows),
        tmp_path / "run",
        preset="tiny",
        model=str(save_tiny_model(kind, tmp_path / kind)),
        max_steps=25,
        settings={"eval.beams": beams, "train.lr": 0.03},
    )
    assert run.summary["verified"] and run.summary["after"]["chrf"] > run.summary["before"]["chrf"] + 10
    inputs, predictions = zip(*((example["input"], example["prediction"]) for example in examples(run)))
    assert bare_generate(run.path / "release", inputs) == list(predictions)


def test_one_batch_of_8_and_8_batches_of_1_give_the_same_update(tmp_path):
    rows = [{**row, "target": " ".join(["a", "b"] * (1 + 7 * index % 30))} for index, row in enumerate(tiny.rows())]
    data, results = tiny.write_rows(tmp_path / "pairs.jsonl", rows), []
    for micro in (8, 1):
        settings = {"train.micro_batch_size": micro, "text.max_new_tokens": 2}
        run = burnish.train(data, tmp_path / f"micro-{micro}", preset="tiny", max_steps=3, settings=settings)
        results.append([(line["loss"], line["grad_norm"]) for line in run.history if "loss" in line])
    assert len(results[0]) == 3
    torch.testing.assert_close(*map(torch.tensor, results), rtol=1e-4, atol=0)


def test_tokenised_rows_give_the_batches_of_their_texts(tmp_path):
    model, tokenizer = str(save_tiny_model("t5", tmp_path / "t5")), t5_tokenizer()
    rows = [row for row in tiny.rows() if "<" not in row["target"]]
    padded = {"padding": "max_length", "max_length": 40}
    stored = [
        {
            "input_ids": tokenizer(row["input"], **padded).input_ids,
            "labels": tokenizer(row["target"], **padded).input_ids,
        }
        for row in rows
    ]
    recipes = []
    for name, some in (("raw", rows), ("stored", stored)):
        val = tiny.write_rows(tmp_path / name / "val.jsonl", some[:3])
        recipes.append(
            planned(tiny.write_rows(tmp_path / name / "train.jsonl", some[3:]), model=model, **{"data.val": str(val)})[
                0
            ]
        )
    torch.testing.assert_close(*(recipe.batches.load(0, 0, 8) for recipe in recipes))
    assert recipes[0].evaluate("val").examples == recipes[1].evaluate("val").examples
    assert planned(tmp_path / "stored" / "train.jsonl")[0].evaluate("val").examples, "random weights take any ids"


def test_what_is_added_cut_or_changed_is_told_before_training(tmp_path, capsys):
    odd = [
        {"input": "boats " * 40, "target": "one\ntwo"},
        {"input": "a", "target": "x </s> y"},
        {"input": "b", "target": "z " * 50},
    ]
    train, val = (
        tiny.write_rows(tmp_path / name, rows) for name, rows in (("train.jsonl", odd), ("val.jsonl", tiny.rows()))
    )
    limits = {"text.max_input_tokens": 30, "text.max_target_tokens": 20, "data.val": str(val)}
    recipe, _ = planned(train, model=str(save_tiny_model("t5", tmp_path / "t5")), **limits)
    told = capsys.readouterr().err
    assert "could not write them: / <" in told
    assert "1 of 3 training inputs are cut to 30 tokens. The longest has 41" in told
    assert "1 of 3 training targets are cut to 20 tokens" in told
    assert "train.jsonl, line 1: 'one\\ntwo' becomes 'one two'" in told
    assert "train.jsonl, line 2: 'x </s> y' becomes 'x y'" in told
    assert recipe.codec.end_id not in recipe.text.targets[2]


def test_refusals(tmp_path):
    data, databases = tiny.write_data(tmp_path), str(tiny.write_databases(tmp_path / "databases"))
    with pytest.raises(InputError, match=r"cannot train in fp16.*bf16 or fp32"):
        planned(data, **{"train.precision": "fp16"})
    with pytest.raises(InputError, match="only 96 positions"):
        planned(data, model=str(save_tiny_model("bart", tmp_path / "bart")), **{"text.max_input_tokens": 97})
    for name, problem in ((None, 'no "db_id" column'), ("other", 'there is no database "other"')):
        rows = [{**row, "db_id": name} for row in tiny.rows()]
        with pytest.raises(InputError, match=problem):
            planned(tiny.write_rows(tmp_path / f"{name}.jsonl", rows), **{"eval.databases": databases})


def test_a_time_budget_shortens_the_run_once(tmp_path, monkeypatch):
    rows = [{"input": f"boat {number}", "target": f"number {number}"} for number in range(1000)]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    monkeypatch.setattr(Budget, "_timed", lambda *_: 0.35)  # with the update, about a step a second
    assert planned(data, 1000)[1].steps == 113
    recipe, plan = planned(data, 60, **{"train.max_steps": 113})
    assert recipe.settings.train.max_steps == 113, "or else the same command would refuse to resume"
    assert 25 < plan.steps < 48 and 50 < plan.seconds <= 61
    assert any("of 113 steps" in note for note in plan.notes)
    stored = recipe.settings.model_dump()
    assert recipe.plan(5).steps == plan.steps and recipe.settings.model_dump() == stored


def test_a_budget_binds_a_new_run_whatever_is_set_and_never_a_resumed_one(tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "_timed", lambda *_: 0.7)
    data, chosen = tiny.write_data(tmp_path), {"train.max_steps": 500, "eval.every_steps": 9, "eval.quick_examples": 4}
    assert planned(data, 60, **chosen)[1].steps < 60
    assert planned(data, **chosen)[0].plan(60).steps == 500
    assert planned(data, **chosen, **{"train.budget_steps": 7})[1].steps == 500, "as in another run's config.yaml"


def test_a_very_short_budget_also_measures_fewer_examples(tmp_path):
    rows = [{"input": f"boat {number}", "target": f"number {number}"} for number in range(1000)]
    recipe, plan = planned(tiny.write_rows(tmp_path / "pairs.jsonl", rows), 0.001)
    evaluation = recipe.evaluate("val")
    assert (plan.steps, len(evaluation.examples)) == (1, 32)
    assert "32 of the 100 examples" in evaluation.notes[0]


def test_the_laptop_example_evaluates_and_saves_at_each_of_five_epochs(tmp_path):
    model = str(save_tiny_model("t5", tmp_path / "t5"))
    recipe, plan = planned(tiny.write_data(tmp_path), preset="t5-small", config=LAPTOP, model=model)
    (stage,) = recipe.stages()
    assert plan.steps == 5 * stage.validate_every == 5 * stage.batches.steps_per_epoch
    assert {group.lr_scale for group in stage.task.param_groups()} == {1}
    assert recipe.settings.checkpoint.every_epochs == 1


def test_characters_that_are_not_added_are_reported(tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", [{"input": f"ñ {row}", "target": "a < 3"} for row in range(10)])
    planned(data, model=str(save_tiny_model("t5", tmp_path / "t5")), **{"text.add_characters": False})
    told = capsys.readouterr().err
    assert "9 of 9 training targets have text that the tokenizer cannot write" in told
    assert "1 of 1 validation rows have the unknown token" in told


def test_t5_falls_back_to_fp32_where_the_machine_would_choose_fp16(tmp_path):
    settings = resolve("seq2seq", "tiny", None, {"data.path": tiny.write_data(tmp_path), "train.precision": "auto"})
    settings.train.precision = "fp16"  # as choose_machine does on a GPU without bf16
    recipe = Seq2SeqRecipe(settings, check_data(settings.data, settings.seed), Machine(torch.device("cpu"), "fp16"))
    assert recipe.machine.precision == settings.train.precision == "fp32"


@pytest.mark.parametrize("shards", [1, 2])
def test_a_sharded_model_runs_every_layer(tmp_path, shards):
    folder = save_tiny_model("bart", tmp_path / "bart")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"encoder_layerdrop": 1.0}))
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.rows())
    recipe, _ = planned(data, model=str(folder), **{"train.dropout": 0.1})
    recipe.machine = replace(recipe.machine, world_size=shards, shards=shards)
    stage = next(recipe.stages())
    stage.task.train()(stage.batches.load(0, 0, 2), 0).total.backward()
    assert all((layer.fc1.weight.grad is not None) == (shards > 1) for layer in recipe.model.get_encoder().layers)
