import json
import subprocess
import sys

import pytest

import genloop
from bench import compare
from genloop.bench import command, loops, workloads
from genloop.bench.backend import GenloopBackend
from genloop.bench.limits import DecoderWork
from tests.support.helpers import some_tokens, without_wines_noise
from tests.support.tiny import write_checkpoint

SMALL = ["--rounds", "1", "--contexts", "8", "--prompts", "40", "--threads", "1", "--device", "cpu"]


def bench(*arguments):
    return subprocess.run([sys.executable, "-m", "genloop.bench", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("make", [loops.PlainLoop, loops.BoundOutputs, loops.SharedCache, GenloopBackend])
def test_every_contender_computes_the_same_thing(make, folder, plain):
    backend, tokens = make(str(folder), threads=1), [5, 6, 7, 8]
    for _ in range(6):
        tokens.append(int(plain.logits(tokens)[-1].argmax()))
    assert workloads.greedy(backend, tokens[:4], 6) == tokens[4:]
    backend.rewind(5)
    assert backend.extend([9, 10]) == pytest.approx(plain.logits([*tokens[:5], 9, 10])[-1], abs=1e-3)


def test_the_table_and_the_json_hold_every_measure(checkpoint, tmp_path):
    done = bench(checkpoint, *SMALL, "--profile", "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    measures = {measure["name"]: measure for measure in results["measures"]}
    for name in (
        "first token, prompt of 40",
        "decode step at 8",
        "rewind 8 and append at 8",
        "resident after 40 tokens",
    ):
        assert set(measures[name]["values"]) == {"genloop", "genloop, stock", "plain loop"}
        assert min(measures[name]["values"].values()) > 0
    assert len(measures["Python in a step"]["samples"]["genloop"]) == 3
    assert all(name in done.stdout for name in measures)
    assert results["limit"]["multiplies_per_token"] == 2 * 64 * (128 + 64 + 3 * 160)
    attention = 2 * 2 * 64 * sum(range(41))  # layers, keys and values, the queries' width, the pairs of positions
    assert results["limit"]["multiplies"]["first token, prompt of 40"]["attention"] == attention
    bytes_per_token = int(results["setup"]["cache"].split()[0])
    assert results["limit"]["cache_bytes"] == {"decode step at 8": (8 + 16) * bytes_per_token}
    assert "above 1x, 'genloop' is the faster" in done.stdout
    assert "of the memory's bandwidth" in done.stdout
    assert "of the peak of" in done.stdout
    assert results["operators"]["step at 40"]["native attention"] > 0


def test_a_prompt_that_is_timed_again_is_computed_again(folder, monkeypatch):
    backend, prompt = GenloopBackend(str(folder), threads=1), some_tokens(100)
    for _ in range(3):
        workloads.first_token(backend, prompt)
    assert backend.model.stats.tokens_computed == 300

    reused = []

    def measure(model, drafter, rounds):
        for _ in range(2):
            model.sequence(prompt).logits()
        reused.append(model.stats.tokens_reused)
        return []

    monkeypatch.setattr(command.strategies, "measure", measure)
    command.execute(command.make_parser("", "").parse_args([str(folder), *SMALL, "--strategies"]))
    assert reused == [0]


def test_a_sliding_window_bounds_the_work(tmp_path):
    source = write_checkpoint(tmp_path / "source", model_type="mistral", sliding_window=4)
    folder = genloop.convert(source, tmp_path / "model", precision="int4")
    work = DecoderWork(folder / "model.onnx", vocab_size=300, head_dim=16)
    assert (work.positions_read(3), work.positions_read(100)) == (3, 4)
    assert work.prefill_multiplies(6)["attention"] == 2 * 2 * 64 * (1 + 2 + 3 + 4 + 4 + 4)


def test_a_published_model_has_its_own_sizes():
    args = compare.parse(["1.7B", "--contexts", "64"])
    assert (args.model, args.contexts, args.prompts) == ("HuggingFaceTB/SmolLM2-1.7B-Instruct", [64], [256])
    assert compare.parse(["some/model"]).model == "some/model"


def test_explain_adds_one_change_at_a_time(folder):
    header = bench(folder, *SMALL, "--explain").stdout.splitlines()[2]
    steps = ["plain loop", "+ bound outputs", "+ shared cache", "+ last-row logits", "+ native kernels"]
    assert [cell.strip() for cell in header.split("|")[2:-1]] == steps


def test_a_failure_is_one_line(tmp_path):
    done = bench(tmp_path)
    assert (done.returncode, done.stdout, len(without_wines_noise(done.stderr.encode()).splitlines())) == (1, "", 1)
    assert "holds no model" in done.stderr


def test_strategies(folder, tmp_path):
    done = bench(folder, *SMALL, "--strategies", "--draft", folder, "--json", tmp_path / "results.json")
    assert done.returncode == 0, done.stderr
    rows = {row["name"]: row for row in json.loads((tmp_path / "results.json").read_text())["strategies"]}
    assert rows["explaining, draft of 4"]["accepted"] == rows["explaining, draft of 4"]["drafted"] > 0
    assert all(name in done.stdout and row["speed_up"] > 0 for name, row in rows.items())
    assert "step of 4 beams" in done.stdout


def test_strategies_let_no_drafter_remember_an_answer(folder):
    model = genloop.load(folder, device="cpu", prefix_reuse=False)
    variants = command.strategies._drafting("", genloop.SuffixDrafter(), [4])
    once, thrice = (command.strategies._against_plain(model, ("Hello", ""), variants, rounds)[0] for rounds in (1, 3))
    assert (thrice["drafted"], thrice["accepted"]) == (3 * once["drafted"], 3 * once["accepted"])


def test_strategies_without_a_drafter(folder, capsys):
    command.execute(command.make_parser("", "").parse_args([str(folder), *SMALL, "--strategies", "--draft", "none"]))
    table = capsys.readouterr().out
    assert "JSON, many keys" in table
    assert "draft of" not in table


def test_batches(folder):
    table = bench(folder, *SMALL, "--batches").stdout
    assert "64 prompts, 8 at a time" in table
    assert "64 prompts, one by one" in table


def test_other_kinds_of_model_get_the_loops_that_can_run_them(world):
    def contenders(kind, *words):
        args = command.make_parser("", "").parse_args([str(world(kind).path), *words])
        return {each.name: each for each in command._contenders(args, genloop.load(args.model), {"threads": 1})}

    ladder = contenders("concat", "--explain")
    assert "+ shared cache" not in ladder
    assert loops.BoundOutputs(**ladder["+ bound outputs"].settings).start([5, 6]).ndim == 1
    assert "plain loop" not in contenders("hybrid")
    for kind, remedy in [("hybrid", "Leave out --explain"), ("encoder-decoder", "Pass a text model")]:
        with pytest.raises(genloop.ModelError, match=remedy):
            command.execute(command.make_parser("", "").parse_args([str(world(kind).path), *SMALL, "--explain"]))
