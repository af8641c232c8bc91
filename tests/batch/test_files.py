"""`genloop batch`, on files as people save them."""

import pytest

import genloop
from genloop.batch import reading, rows
from genloop.batch.ray import Generate
from tests.support.batches import CLEAN, PROMPTS, jsonl, reply
from tests.support.helpers import forcing


def csv_text(delimiter, header=("id", "prompt")):
    cells = [header, *((str(i), '"' + prompt.replace('"', '""') + '"') for i, prompt in enumerate(PROMPTS))]
    return "".join(delimiter.join(row) + "\n" for row in cells)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN),
        ("a.JSONL", "\ufeff" + CLEAN.replace("\n", "\r\n\r\n").rstrip()),
        ("a.ndjson", CLEAN.encode("utf-16")),
        ("a.csv", csv_text(",")),
        ("a.csv", csv_text(", ")),
        ("a.csv", "\ufeffsep=;\r\n" + csv_text(";").replace("\n", "\r\n") + ";\r\n"),
        ("a.csv", ",,\n\n" + csv_text(",", ("id ", " prompt", ""))),
        ("a.tsv", csv_text("\t").encode("utf-16")),
    ],
)
def test_any_way_of_saving_gives_the_same_answers(batch, model, name, content):
    got = [(record["id"], record["prompt"], record["text"]) for record in batch(name, content)]
    assert got == [(str(index), prompt, reply(model, prompt)) for index, prompt in enumerate(PROMPTS)]


def test_plain_lines_stay_text(batch, model):
    lines = ['{"prompt": 1}', " a,b ", "<|im_end|>"]
    records = batch("a.txt", "\n\n".join(lines))
    assert [(r["line"], r["prompt"], r["text"]) for r in records] == [
        (2 * i + 1, p, reply(model, p)) for i, p in enumerate(lines)
    ]


def test_options_for_each_row_and_fields_carried_through(batch, model):
    messages = [{"role": "user", "content": "hi"}]
    records = batch(
        "a.jsonl",
        jsonl(
            {"messages": messages, "system": "be brief", "max_tokens": 9, "meta": {"a": [1, None]}, "text": "mine"},
            {"prompt": "hi", "seed": 4, "temperature": 2},
            {"prompt": "hi", "json_schema": {"enum": [[1], [2]]}, "stop": None},
            {"prompt": "hi"},
        ),
        "--seed", 1,
    )  # fmt: skip
    seeded = genloop.Sampler(seed=1)
    assert records[0]["text"] == reply(
        model, [{"role": "system", "content": "be brief"}, *messages], 9, sampler=seeded.spawn(0)
    )
    assert (records[0]["meta"], records[0]["input_text"]) == ({"a": [1, None]}, "mine")
    assert records[1]["text"] == reply(model, "hi", sampler=genloop.Sampler(2, seed=4))
    assert records[2]["parsed"] in ([1], [2])
    assert records[3]["text"] == reply(model, "hi", sampler=seeded.spawn(3))


def test_options_in_a_spreadsheet(batch, model):
    records = batch("a.csv", "Prompt;Max Tokens;temperature;seed\nhi;3,0;1,5;7\nhi;;;\nhi;1.000;;\n", "--raw")
    sampled = model.sequence("hi").generate(3, sampler=genloop.Sampler(1.5, seed=7))
    assert [record.get("text") for record in records] == [sampled.text, model.sequence("hi").generate(5).text, None]
    assert "max_tokens cannot be read from '1.000'" in records[2]["error"]


def test_an_empty_column_does_not_hide_its_namesake(batch, model):
    (record,) = batch("a.csv", "prompt,max_tokens,Max Tokens,note,Note\nhi,2,,a,b\n")
    assert record["text"] == reply(model, "hi", 2)


def test_a_datasets_streams_do_not_depend_on_how_columns_are_spelt(folder):
    generate = Generate(str(folder), load_options={"device": "cpu"}, max_tokens=5, seed=1)
    plain, spelt = (
        dict(zip(names, ([1, 2], ["hi", "hi"]), strict=True)) for names in (("id", "prompt"), ("ID", "Prompt"))
    )
    one, two = generate(spelt)["text"]
    assert one != two
    assert [one, two] == generate(plain)["text"].tolist()


def test_a_bad_row_gets_an_error_and_the_rest_go_on(batch, model, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE", 2000)
    bad = {
        b"{oops": "not valid JSON",
        b"17": "not a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": 5}': "must be a string",
        b'{"other": 5}': "either a prompt or messages",
        b'{"prompt": "a", "top_p": 7}': "top_p",
        b'{"prompt": "a", "Prompt": "b"}': "'prompt' and 'Prompt' are both",
        b'{"prompt": "a", "prompt": "b"}': "two values for 'prompt'",
        b'{"prompt": "a", "x": NaN}': "NaN",
        b'{"prompt": "a", "x": 1e999}': "1e999",
        b'{"prompt": "a", "json_schema": {"type": 5}}': "schema",
        b'{"prompt": "a", "json_schema": "{\\"const\\": Infinity}"}': "Infinity",
        b'{"messages": [{"role": "user", "content": %s}]}' % (b"[" * 600 + b"]" * 600): "limit of 256 levels",
        b'{"prompt": "a", "regex": "("}': "regular expression",
        b'{"messages": [{"content": "a"}]}': "role",
        b'{"prompt": "%s"}' % (b"x" * 900): "context length",
        b'{"prompt": "%s"}' % (b"x" * 9000): "longer than the limit",
    }
    records = batch("a.jsonl", b"".join(line + b'\n{"prompt": "hi"}\n' for line in bad))
    assert [record["line"] for record in records] == list(range(1, 2 * len(bad) + 1))
    for record, message in zip(records[::2], bad.values(), strict=True):
        assert message in record["error"]
    assert {record["text"] for record in records[1::2]} == {reply(model, "hi")}


def test_bad_csv_rows(batch):
    records = batch("a.csv", 'prompt\none, two\n"fine"\n"never closed\nmore\n')
    assert [(record["line"], "error" in record) for record in records] == [(2, True), (3, False), (4, True)]
    assert "Lines 4 to 5" in records[2]["error"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "question\nhi\n", [], "no column named prompt"),
        ("a.csv", "prompt,a,a\n", [], "two columns"),
        ("a.csv", "text,kind\nhi,answer\nho,prompt\nhe,answer\n", [], "no column named prompt"),
        ("a.csv", "My prompts\n\nid,prompt\n1,hi\n", [], "If line 3 is, empty the lines above it"),
        ("a.csv", "id,prompt\n1,hi\n\ufeffid,prompt\n2,ho\n", [], "Line 3 of"),
        ("a.csv", 'prompt\n"one\n"two" three\nfour\n', [], "Lines 2 to 3 are not valid CSV"),
        ("a.json", '\n[{"prompt": "hi"}]', [], "JSON array"),
        ("a.xlsx", b"PK\x03\x04rest", [], "spreadsheet"),
        ("out.jsonl", CLEAN, [], "is the input"),
        ("a.txt", "hi", ["--top-p", 7], "top_p"),
    ],
)
def test_a_file_that_cannot_be_used(batch, name, content, options, message):
    assert message in batch(name, content, *options)


def test_rows_are_read_only_a_window_ahead(model):
    taken = []

    def endless():
        while True:
            taken.append(None)
            yield reading.Row(
                len(taken), 1, {"prompt": "hi", "max_tokens": 600 if len(taken) == 1 else 1, "min_tokens": 1}
            )

    next(rows.RowRunner(model, max_batch=2).answers(endless()))
    assert len(taken) <= 2 * rows._WINDOW


@pytest.mark.parametrize(
    "table",
    [
        'id\tprompt\n1\t"Stop, he said\n2\tplain\n3\tIt is 12"\n',
        'prompt\tid\n"Stop, he said\t1\nplain\t2\nIt is 12"\t3\n',
        'prompt\n"Stop, he said\nplain\nIt is 12"\n',
    ],
)
def test_stray_quotes_do_not_join_the_lines_of_a_tsv(batch, tmp_path, table):
    doubt = "A quote opens on line 2 and closes on line 4"
    assert doubt in batch("a.tsv", table + "more\tmore\n")
    assert not (tmp_path / "out.jsonl").exists()
    (record,) = batch("a.tsv", table)
    assert doubt in record["error"]
    mended = table.replace('"Stop, he said', '"""Stop, he said"')
    assert [record["prompt"] for record in batch("a.tsv", mended)] == ['"Stop, he said', "plain", 'It is 12"']


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("id,prompt,,\n1,Hello, how are you,,", "5 cells under 4 columns"),
        ("id,prompt,,\n1,Hello, how are you,", "Column 3 has no name, and holds ' how are you'"),
        ("id,prompt,note\n1,Hello, how are you,", "4 cells under 3 columns"),
        ('prompt,max_tokens\nhi,"1,00"', "max_tokens cannot be read from '1,00'"),
        ('prompt,max_tokens\nhi,"1,000"', "max_tokens cannot be read from '1,000'"),
        ("prompt,max_tokens\nhi,1_0", "max_tokens cannot be read from '1_0'"),
        ("prompt;temperature\nhi;1,200", "temperature cannot be read from '1,200'"),
        ("prompt,temperature\nhi,nan", "temperature cannot be read from 'nan'"),
        ("prompt,temprature\nhi,2", "Did you mean 'temperature'?"),
        ("prompt,maxTokens\nhi,2", "Did you mean 'max_tokens'?"),
        ("prompt,max_new_tokens\nhi,2", "Did you mean 'max_tokens'?"),
        ("prompt,enable_thinking\nhi,false", "Did you mean 'chat_template_kwargs'?"),
        ("prompt;stop\nhi;['c', 'd']", "Write a JSON list of strings"),
        ("prompt;stop\nhi;[1]", "Write a JSON list of strings"),
        ("prompt,add_generation_prompt\nhi,maybe", "Write true or false"),
    ],
)
def test_a_cell_that_could_be_misread_is_named(batch, table, cause):
    (record,) = batch("a.csv", table)
    assert cause in record["error"]


def test_fields_that_only_resemble_options_are_carried(batch, model):
    own = dict.fromkeys(["prompt_id", "temperature_c", "step", "message", "image_id", "tool", "top_n", "seeds"], "x")
    (record,) = batch("a.jsonl", jsonl({"prompt": "hi", **own}))
    assert record == record | own | {"text": reply(model, "hi")}


def test_a_stop_cell_holds_a_string_or_a_list(batch):
    table = 'prompt,regex,stop\nhi,abcd,"[""d"",""c""]"\nhi,a\\[b\\]c,[b]\nhi,abcd,d\n'
    assert [record["text"] for record in batch("a.csv", table)] == ["ab", "a", "abc"]


def test_an_index_column_with_no_name(batch, model):
    (record,) = batch("a.csv", ",prompt\n0,hi\n")
    assert (record["column 1"], record["text"]) == ("0", reply(model, "hi"))


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "prompt\nhi\n“café”\n"), ("a.txt", "hi\n“café”"), ("a.jsonl", None)]
)
def test_another_encoding_is_named_and_not_guessed(batch, model, name, content):
    data = (content or jsonl({"prompt": "hi"}, {"prompt": "“café”"})).encode("cp1252")
    assert "--encoding cp1252" in batch(name, data)[1]["error"]
    got = [(record["prompt"], record["text"]) for record in batch(name, data, "--encoding", "cp1252")]
    assert got == [(prompt, reply(model, prompt)) for prompt in ("hi", "“café”")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_named_encoding_drops_the_bom(batch, encoding):
    (record,) = batch("a.txt", "\ufeff日本".encode(encoding), "--encoding", encoding)
    assert record["prompt"] == "日本"


def test_any_exception_fails_its_row_alone(batch, model, monkeypatch):
    prepare = genloop.Model.prepare
    failures = {"a": MemoryError(), "b": RecursionError("deep")}

    def failing(self, messages, **options):
        if failure := failures.get(messages[0]["content"]):
            raise failure
        return prepare(self, messages, **options)

    want = reply(model, "hi")
    monkeypatch.setattr(genloop.Model, "prepare", failing)
    first, second, third = batch("a.txt", "a\nb\nhi")
    assert "not enough memory" in first["error"]
    assert (second["error"], third["text"]) == ("RecursionError: deep", want)


def test_an_answer_of_infinity_is_an_error(batch, model, monkeypatch):
    named_options = rows.named_options
    wanted = forcing([*model.encode("1e999"), model.eos_ids[0]])
    monkeypatch.setattr(rows, "named_options", lambda *settings: named_options(*settings) | wanted)
    (record,) = batch("a.jsonl", jsonl({"prompt": "hi", "json_schema": {"type": "number"}}))
    assert record.keys() == {"line", "prompt", "json_schema", "error"}
    assert "Infinity" in record["error"] or "1e999" in record["error"]


def test_a_whole_number_with_an_exponent_counts_only_if_no_digit_is_lost(batch):
    rows = batch("a.csv", "prompt,min_tokens,max_tokens\nhi,4,4.00E+00\nhi,4,1.23E+03\nhi,4,4.50E+00\n")
    assert rows[0]["new_tokens"] == 4
    assert all("max_tokens cannot be read" in row["error"] for row in rows[1:])


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "utf-8-sig"), ("a.txt", "utf-8-sig"), ("a.txt", "utf-16")])
def test_a_bom_that_contradicts_the_named_encoding(batch, name, encoding):
    assert "Leave out --encoding" in batch(name, "prompt\ncafé\n".encode(encoding), "--encoding", "cp1252")
