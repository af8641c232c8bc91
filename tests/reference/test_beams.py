import pytest

import genloop

pytestmark = [pytest.mark.reference, pytest.mark.real]

SEARCHES = [(4, 1.0, 1.0), (3, 0.0, 1.0), (2, 2.0, 1.0), (4, 0.6, 1.3)]  # width, length penalty, repetition penalty


def test_the_beams_and_scores_of_transformers(smol, smol_checkpoint, outside):
    prompt = smol.sequence(smol.prepare("What is the capital of France?"))
    searches = [{"num_beams": w, "length_penalty": lp, "repetition_penalty": rp} for w, lp, rp in SEARCHES]
    want = outside("transformers_beams", smol_checkpoint, {"prompt": prompt.tokens, "count": 16, "searches": searches})
    beams = [
        beam
        for width, length_penalty, repetition in SEARCHES
        for beam in genloop.beam_search(prompt, width, 16, length_penalty, [genloop.RepetitionPenalty(repetition)])
    ]
    assert [list(beam.tokens) for beam in beams] == [[token for token in row[1:] if token >= 0] for row in want]
    assert [beam.score for beam in beams] == pytest.approx(want[:, 0].tolist(), abs=1e-3)
    assert {beam.finish_reason for beam in beams} == {"eos", "length"}
