"""What the tests of batch files share."""

import json

PROMPTS = ['Hello, "there"', "café; thé\nsecond line", "007"]


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


CLEAN = jsonl(*({"id": str(index), "prompt": prompt} for index, prompt in enumerate(PROMPTS)))


def strict_records(path):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text("utf-8").splitlines()]


def reply(model, messages, max_tokens=5, **options):
    return model.sequence(model.prepare(messages)).generate(max_tokens, **options).text
