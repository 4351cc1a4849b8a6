"""Models from ONNX's text syntax."""

from onnx import parser


def text_model(signature, body, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "acme" : 1]>'
    return parser.parse_model(f"{header} g {signature} {{ {body} }}")
