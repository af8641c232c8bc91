"""Returns a Pydantic object for a picture. The schema constrains every token, so a finished reply always validates.

Usage: python examples/picture_to_json.py PICTURE [MODEL]     (needs `pip install pydantic`)
"""

import sys

from pydantic import BaseModel, Field

import genloop


class Picture(BaseModel, extra="forbid"):  # a small model would go on inventing fields
    description: str = Field(pattern=r"^[A-Z][A-Za-z0-9 ,'-]{1,150}\.$")  # one sentence
    main_object: str = Field(pattern="^[a-z]{1,20}$")  # one word


if len(sys.argv) < 2:
    sys.exit(__doc__)
model = genloop.load(sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct")

question = "Describe this picture in JSON, with a description and its main_object."
inputs = model.prepare(question, images=[sys.argv[1]], max_tiles=1)
print(inputs, file=sys.stderr)  # every tensor's name, shape and dtype

picture = model.sequence(inputs).generate(max_tokens=400, constraint=genloop.JsonSchema(Picture)).parsed
print(repr(picture))
