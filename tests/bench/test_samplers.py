import re

import genloop
from genloop.bench import samplers
from genloop.sampling import filters, processors


def test_every_built_in_has_a_row(checkpoint, capsys):
    assert samplers.main([str(checkpoint), "--rounds", "1", "--threads", "1"]) == 0
    out = capsys.readouterr().out
    homes = (filters.__name__, processors.__name__)
    built_ins = {name for name in genloop.__all__ if getattr(genloop, name).__module__ in homes} | {"Mirostat"}
    assert set(re.findall(r"^(\w+)(?: +\d+\.\d{3}){3}$", out, re.MULTILINE)) == built_ins
    assert re.search(r"int4 on cpu>, 1 threads\nA stateful sampler decodes at \d\.\d+ x", out)
