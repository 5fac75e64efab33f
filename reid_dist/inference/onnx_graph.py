"""Rewrites an exported graph to use only operators that OpenCV 4 imports correctly, and no shape arithmetic.

onnxruntime runs shape arithmetic on the CPU, which boxmot forbids with device=cuda.
"""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxscript import ir, optimizer

_RESHAPE_OPERATORS = ("Reshape", "Squeeze", "Unsqueeze")

Step = tuple[str, list[Any]]  # the operator type and its additional inputs


def simplify_graph(model: ir.Model, example: np.ndarray) -> None:
    """Rewrite `model` in place without changing its output. `example` is an input batch of two images."""
    shape_nodes = [node for node in model.graph if node.op_type in (*_RESHAPE_OPERATORS, "Expand")]
    shapes = dict(zip(shape_nodes, _measure_output_shapes(model, shape_nodes, example), strict=True))
    for node in list(model.graph):
        rewrite = _rewrite_expand if node.op_type == "Expand" else _rewrite_node
        if steps := rewrite(node, shapes.get(node, [])):
            _replace_node(model.graph, node, *steps)
    optimizer.remove_unused_nodes(model)


def minimize_ir_version(model: ir.Model) -> None:
    """Set the lowest IR version that the opset allows, since older runtimes reject newer versions."""
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    model.ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    # Metadata below the model level requires IR version 10, and contains stack traces with local paths.
    items: list[Any] = [model.graph, *model.graph.inputs, *model.graph.initializers.values()]
    for item in items + [item for node in model.graph.all_nodes() for item in (node, *node.outputs)]:
        item.metadata_props.clear()


def _rewrite_expand(node: ir.Node, shape: list[int]) -> tuple[Any, list[Step]] | None:
    """Broadcast to the batch size, as for a class token, by adding zeros that are computed from the input."""
    value = node.inputs[0]
    if [length for length in shape if length < 0] != [-1] or not (value and value.dtype == ir.DataType.FLOAT):
        return None
    assert node.graph is not None
    images = node.graph.inputs[0]
    if images.dtype != ir.DataType.FLOAT:
        images = next(consumer.outputs[0] for consumer in images.consumers() if consumer.op_type == "Cast")
    return images, [
        ("Slice", [[0, 0, 0], [1, 1, 1], [1, 2, 3]]),
        ("Reshape", [[min(length, 1) for length in shape]]),
        ("Mul", [np.zeros(np.abs(shape), np.float32)]),
        ("Add", [value]),
    ]


def _rewrite_node(node: ir.Node, shape: list[int]) -> tuple[Any, list[Step]] | None:
    """Return a value and the steps that compute the output of `node` from it, or None to keep `node`."""
    first_input = node.inputs[0] if node.inputs else None
    if node.op_type == "HardSigmoid":  # OpenCV misinterprets its product with any tensor as HardSwish
        slope, offset = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
        return first_input, [("Mul", [slope]), ("Add", [offset]), ("Clip", [0.0, 1.0])]
    if node.op_type == "ReduceMean" and _is_spatial_reduction(*node.inputs):  # OpenCV infers a wrong output shape
        pooling: list[Step] = [("GlobalAveragePool", [])]
        return first_input, pooling if node.attributes.get_int("keepdims") != 0 else [*pooling, ("Flatten", [])]
    if sum(length < 0 for length in shape) == 1:  # OpenCV evaluates computed shapes at batch size 1
        return first_input, [("Reshape", [[max(length, -1) for length in shape]])]
    return None


def _is_spatial_reduction(maps: ir.Value | None, axes: ir.Value | None = None) -> bool:
    is_map = maps is not None and maps.shape is not None and len(maps.shape) == 4
    return bool(is_map and axes and axes.const_value is not None and sorted(axes.const_value.numpy() % 4) == [2, 3])


def _replace_node(graph: ir.Graph, node: ir.Node, value: ir.Value, steps: list[Step]) -> None:
    def convert_to_value(operand: Any) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        tensor = ir.tensor(operand, ir.DataType.INT64 if isinstance(operand, list) else ir.DataType.FLOAT)
        name = f"constant_{len(graph.initializers)}"
        shape = ir.Shape(tensor.numpy().shape)
        constant = ir.Value(name=name, const_value=tensor, shape=shape, type=ir.TensorType(tensor.dtype))
        graph.register_initializer(constant)
        return constant

    nodes = []
    for index, (operator, inputs) in enumerate(steps):
        nodes.append(ir.node(operator, [value, *map(convert_to_value, inputs)], name=f"{node.name}_{index}"))
        value = nodes[-1].outputs[0]
        value.name = f"{node.outputs[0].name}_step_{index}"
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, [value])


def _measure_output_shapes(model: ir.Model, nodes: list[ir.Node], example: np.ndarray) -> list[list[int]]:
    """Measure the output shapes of `nodes`, which the exporter may omit. -k denotes a dynamic length, k at batch 1."""
    if not nodes:
        return []
    proto = ir.to_proto(model)
    names = [node.outputs[0].name or "" for node in nodes]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    outputs = (session.run(names, {"images": example[:batch_size]}) for batch_size in (1, 2))
    shapes = [(single.shape, double.shape) for single, double in zip(*outputs, strict=True)]
    return [[m if m == n else -m for m, n in zip(*pair, strict=True)] for pair in shapes]
