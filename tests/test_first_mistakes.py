"""What a newcomer gets wrong first is answered with the remedy."""

import pydantic
import pytest

import genloop
from genloop.cli.main import main

MISTAKES = {
    r"append the argmax\(\)": lambda model, seq: seq.append(seq.logits().repeat(100)),
    "several to model.generate": lambda model, seq: model.sequence(["Hello", "Bye"]),
    r"model.prepare\(text, images=": lambda model, seq: model.sequence("What?", images=["cat.png"]),
    "was given images=5": lambda model, seq: genloop.Chat(model).send("Hi", 5),
    r"Write Sampler\(": lambda model, seq: seq.generate(sampler=genloop.Sampler),
    "sampler must be an object": lambda model, seq: seq.generate(sampler=pydantic.BaseModel),
    r"DraftModel\(model\)": lambda model, seq: seq.generate(drafter=model),
    r"genloop.JsonSchema\(schema\)": lambda model, seq: seq.generate(constraint={"type": "object"}),
    "holds <class 'str'>": lambda model, seq: genloop.JsonSchema({"name": str}),
}


@pytest.mark.parametrize("remedy", MISTAKES)
def test_the_remedy_is_named(model, remedy):
    with pytest.raises(genloop.InputError, match=remedy):
        MISTAKES[remedy](model, model.sequence([5, 6]))


def test_a_converted_model_goes_by_the_name_it_was_loaded_by(checkpoint):
    model = genloop.load(checkpoint)
    with pytest.raises(genloop.ModelError) as caught:
        model.transcribe("talk.flac")
    assert str(checkpoint) in repr(model)
    assert str(caught.value).startswith(f"{checkpoint} is not a speech model")


def test_a_missing_file_of_prompts(folder, tmp_path, capsys):
    assert main(["batch", str(folder), str(tmp_path / "prompts.txt"), str(tmp_path / "answers.jsonl")]) == 1
    assert "prompts.txt does not exist. Pass a file of prompts" in capsys.readouterr().err
