"""Returns a Pydantic object for a picture. The schema constrains every token, so a finished reply always validates.

Usage: python examples/picture_to_json.py PICTURE [MODEL]     (needs `pip install pydantic`)
"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import genloop


class Picture(BaseModel):
    description: str = Field(max_length=120)
    subject: Literal["animal", "person", "vehicle", "building", "landscape", "other"]


if len(sys.argv) < 2:
    sys.exit(__doc__)
model = genloop.load(sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct")

question = "Describe this picture in one short sentence, and say what kind of thing its subject is. Answer in JSON."
inputs = model.prepare(question, images=[sys.argv[1]], max_tiles=1)
print(inputs, file=sys.stderr)  # every tensor's name, shape and dtype

picture = model.sequence(inputs).generate(max_tokens=1000, constraint=genloop.JsonSchema(Picture)).parsed
print(repr(picture))
