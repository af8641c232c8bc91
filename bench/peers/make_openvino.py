"""Exports a checkpoint for OpenVINO, in symmetric int4 with blocks of 32, like onnxruntime-genai's export.

    make_openvino.py CHECKPOINT FOLDER

The exporter keeps the embedding and the head in int8. The head is then cut to the last token.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import openvino as ov
from openvino import opset13

with tempfile.TemporaryDirectory(dir=Path(sys.argv[2]).parent) as scratch:
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", sys.argv[1]]
    command += ["--task", "text-generation-with-past", "--disable-convert-tokenizer"]
    command += ["--weight-format", "int4", "--sym", "--group-size", "32", "--ratio", "1.0"]
    subprocess.run([*command, scratch], check=True)
    model = ov.Core().read_model(Path(scratch, "openvino_model.xml"))
    head = model.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    last_row = opset13.slice(head.input_value(0), [-1], [sys.maxsize], [1], [1])  # [batch, 1, hidden]
    head.input(0).replace_source_output(last_row.output(0))
    model.validate_nodes_and_infer_types()
    ov.save_model(model, Path(sys.argv[2], "model.xml"), compress_to_fp16=False)
