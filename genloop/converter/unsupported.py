"""The one refusal for what the converter does not implement."""

from pathlib import Path

from genloop.errors import ModelError


def unsupported(source: Path | str, feature: str) -> ModelError:
    return ModelError(
        f"{source} uses {feature}, which is unsupported in genloop's converter. Export it with "
        "`python -m onnxruntime_genai.models.builder -i SOURCE -o OUTPUT -p int4 -e cpu` or, if that does not know "
        "the model, with `optimum-cli export onnx -m SOURCE OUTPUT`, and load OUTPUT."
    )
