"""The command line: results on stdout, figures on stderr, and failures in one line."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import genloop
from tests.support.helpers import ROOT, copy_of, edit_json, python
from tests.support.plain import log_softmax
from tests.support.tiny import write_checkpoint


def answer(model, messages, **options):
    return model.sequence(model.prepare(messages)).generate(max_tokens=12, **options).text + "\n"


def test_run(cli, folder, model):
    out, err = cli("run", folder, "Hi", "--max-tokens", 12)
    assert out == answer(model, "Hi")
    assert "12 new tokens" in err
    assert cli("run", folder, "--max-tokens", 12, "Hi").out == out
    assert cli("run", folder, "--max-tokens", 12, "--", "-Hi").out == answer(model, "-Hi")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert cli("run", folder, "Hi", "--max-tokens", 12, "--system", "S").out == answer(model, messages)


def test_run_raw_or_without_a_template(cli, folder, model, tmp_path):
    want, copy = model.sequence("Hi").generate(max_tokens=12).text + "\n", copy_of(folder, tmp_path)
    edit_json(copy / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    assert cli("run", folder, "Hi", "--max-tokens", 12, "--raw").out == want
    assert cli("run", copy, "Hi", "--max-tokens", 12).out == want


def test_run_with_a_sampler(cli, folder, model):
    flags = "--max-tokens 12 --temperature 2 --top-k 50 --top-p 0.9 --min-p 0.01 --seed 0 --repetition-penalty 1.5"
    sampler = genloop.Sampler(2, 50, 0.9, 0.01, 0, [genloop.RepetitionPenalty(1.5)])
    assert cli("run", folder, "Hi", *flags.split()).out == answer(model, "Hi", sampler=sampler)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_prompt_files_and_stdin(cli, folder, model, tmp_path, encoding, end):
    data, want = f"Héllo{end}日本{end}".encode(encoding), answer(model, "Héllo\n日本")
    (tmp_path / "prompt.txt").write_bytes(data)
    assert cli("run", folder, "-f", tmp_path / "prompt.txt", "--max-tokens", 12).out == want
    assert cli("run", folder, "-", "--max-tokens", 12, stdin=data).out == want


def test_an_empty_prompt_file(cli, folder, tmp_path):
    (tmp_path / "prompt.txt").write_text("\r\n", "utf-8-sig")
    assert "prompt.txt is empty" in cli("run", folder, "-f", tmp_path / "prompt.txt", status=1).err


def test_alternatives(cli, folder, model, plain):
    lines = cli("run", folder, "Hi", "--raw", "--max-tokens", 3, "--alternatives", 2).out.splitlines()
    odds = np.exp(log_softmax(plain.logits(model.encode("Hi"))[-1]))
    best, second = ([f"{odds[token]:.1%}", repr(model.decode([token]))] for token in np.argsort(-odds)[:2])
    assert (len(lines), lines[0].split()) == (3, [*best, "|", *best, *second])


def test_chat(cli, folder, model):
    chat, options = genloop.Chat(model, system="S"), {"max_tokens": 8, "sampler": genloop.Sampler(seed=1)}
    replies = [chat.send("One", **options), chat.send("Two", **options), chat.regenerate(**options)]
    chat.undo()
    replies.append(chat.send("Thrée", **options))
    script = f"\ufeff/undo\r\nOne\r\n\nTwo\n/retry\n/undo\n/what\n{'x' * 800}\nThrée\n/exit\nFour\n"
    out, err = cli("chat", folder, "--system", "S", "--max-tokens", 8, "--seed", 1, stdin=script.encode())
    assert out == "".join(reply.text + "\n" for reply in replies)
    for line, part in zip(err.splitlines(), ["nothing to undo", "undone", "/retry", "context length"], strict=True):
        assert part in line


@pytest.mark.parametrize("flags", [["--temperature", 0], ["--top-k", 1]])
def test_retry_gives_another_reply(cli, folder, monkeypatch, flags):
    replies = []
    monkeypatch.setattr("genloop.cli.chat.print_stream", lambda stream: replies.append(stream.finish().tokens))
    cli("chat", folder, "--max-tokens", 1, "--seed", 0, *flags, stdin=b"One\n" + b"/retry\n" * 5)
    assert len(set(replies)) == 6


def test_retry_does_not_end_the_same_reply_with_another_end_token(cli, folder, model, tmp_path):
    likeliest = np.argsort(-model.sequence(model.prepare("One")).logits())[:2].tolist()
    two_ends = copy_of(folder, tmp_path)
    edit_json(two_ends / "genai_config.json", lambda config: config["model"].update(eos_token_id=likeliest))
    first, second = cli("chat", two_ends, "--max-tokens", 8, "--top-k", 1, stdin=b"One\n/retry\n").out.split("\n", 1)
    assert first == "" != second.removesuffix("\n")


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_stops_the_reply_alone(tmp_path):
    endless = 60000
    source = write_checkpoint(tmp_path, max_position_embeddings=2 * endless)
    command = [sys.executable, "-m", "genloop", "chat", source, f"--min-tokens={endless}", f"--max-tokens={endless}"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell's background job passes on an ignored SIGINT. A handler is reset to the default in the child.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, cwd=ROOT, bufsize=0, **pipes) as process:
        try:
            process.stdin.write(b"Hi\n")
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(b"/undo\n", timeout=60)
        finally:
            process.kill()
            signal.signal(signal.SIGINT, previous)
    assert (process.returncode, err.split()) == (0, [b"[stopped]", b"[undone]"])


def test_convert(cli, checkpoint, tmp_path):
    assert cli("convert", checkpoint, tmp_path / "out", "--precision", "int4").out == f"{tmp_path / 'out'}\n"
    assert json.loads((tmp_path / "out/genloop.json").read_bytes())["precision"] == "int4"


def test_inspect(cli, folder):
    shown = " ".join(cli("inspect", folder, "--device", "cpu").out.split())
    facts = ["precision fp32", "device cpu", "context length 700", "cache 512 bytes per token", "rewrites "]
    for fact in [*facts, "stage decoder", "input_ids int64", "logits float32"]:
        assert fact in shown


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("run", 2, "required"),
        ("run MODEL - --encoding base64", 2, "no known encoding"),
        ("run MODEL Hi --raw --tools []", 1, "--tools needs a chat template"),
        ("run MODEL Hi --tools [", 1, "--tools is not valid JSON"),
        ("run MODEL Hi --max-tokns 3", 2, "--max-tokns"),
        ("run MODEL Hi --top-k many", 2, "many"),
        ("run MODEL", 1, "prompt"),
        ("run absent Hi", 1, "absent does not exist"),
        ("run absent Hi --top-p 1.5", 1, "top_p"),
        ("run MODEL Hi --device tpu", 1, "tpu"),
        ("run MODEL Hi --raw --system S", 1, "--system"),
        ("run MODEL -f absent.txt", 1, "absent.txt"),
        ("run MODEL -", 1, "--encoding cp1252"),
        ("run MODEL LONG", 1, "context length of 700"),
        ("chat MODEL", 1, "Save it as UTF-8"),
        ("convert MODEL MODEL", 1, "already exists"),
        ("inspect MODEL --precision int3", 1, "int3"),
    ],
)
def test_a_failure_is_one_line(cli, folder, words, status, message):
    words = [{"MODEL": folder, "LONG": "x" * 800}.get(word, word) for word in words.split()]
    out, err = cli(*words, stdin="café\n".encode("cp1252"), status=status)
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


def test_a_pipe_gets_utf_8_whatever_the_locale(folder, model):
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    want = answer(model, "Hi")
    assert not want.isascii()
    assert python("-m", "genloop", "run", folder, "Hi", "--max-tokens", 12, env=env) == want.replace("\r", "\n")


def test_a_speech_model_takes_no_prompt(cli, world, tmp_path):
    (tmp_path / "in.txt").write_text("Hello")
    for command, *rest in (["run", "Hello"], ["chat"], ["batch", tmp_path / "in.txt", tmp_path / "out.jsonl"]):
        assert "genloop transcribe" in cli(command, world("encoder-decoder").path, *rest, status=1).err


def test_a_prompt_file_in_a_named_encoding(cli, folder, model, tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_bytes("“café”\r\n".encode("cp1252"))
    assert cli("run", folder, "-f", path, "--encoding", "cp1252", "--max-tokens", 12).out == answer(model, "“café”")


def test_an_unknown_chat_command_is_not_sent(cli, folder, model):
    out, err = cli("chat", folder, "--max-tokens", 12, stdin=b"/save x\n/save-as x\n/etc/hosts is what?\n")
    assert out == answer(model, "/etc/hosts is what?")
    assert ["unknown command" in line and "/retry" in line for line in err.splitlines()] == [True, True]


def test_no_command_lists_the_commands(cli):
    words = [line.split()[0] for line in cli().out.splitlines() if line.strip()]
    assert {"run", "chat", "batch", "transcribe", "convert", "inspect", "bench"} <= set(words)


def test_bench_is_a_command(cli, folder):
    flags = ["--rounds", 1, "--contexts", 8, "--prompts", 8, "--threads", 1, "--device", "cpu", "--explain"]
    assert "decode step at 8" in cli("bench", folder, *flags).out


@pytest.mark.parametrize(
    ("words", "function"),
    [
        ("run a/b Hi", "genloop.cli.generating.load"),
        ("chat a/b", "genloop.cli.generating.load"),
        ("batch a/b in.txt out.jsonl", "genloop.cli.generating.load"),
        ("transcribe a/b -", "genloop.cli.generating.load"),
        ("inspect a/b", "genloop.cli.generating.load"),
        ("convert a/b out", "genloop.cli.convert.convert"),
        ("bench a/b", "genloop.load"),
    ],
)
def test_each_command_takes_a_revision_and_a_subfolder(cli, tmp_path, monkeypatch, words, function):
    def opened(source, *_, revision, subfolder, **options):
        raise genloop.ModelError(f"{source} at {revision} in {subfolder}")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("Hi")
    monkeypatch.setattr(function, opened)
    assert "a/b at v2 in int4" in cli(*words.split(), "--revision", "v2", "--subfolder", "int4", status=1).err
