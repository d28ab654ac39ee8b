"""The whole sampler as one ONNX file."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scm.conditions.given import COND
from scm.data import conds
from scm.errors import optional, require
from scm.models.model import Model
from scm.runtime.files import MARK, check_replaceable, replacing

LARGEST = 2**31 - 2**26  # bytes of weights: an ONNX file holds 2 GiB
DOMAIN = "scm"  # of the placeholders


class Network(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.net = model.net

    def forward(self, x: Tensor, t: Tensor, *conditions: Tensor) -> Tensor:
        return self.model(x, t, _named(self.model, conditions))


class Sampler(nn.Module):
    """With a placeholder for each call of the network, since tracing that takes seconds."""

    def __init__(self, model: Model, steps: int) -> None:
        super().__init__()
        self.model = model
        self.times = model.times(steps)
        self.vae = model.vae and model.vae.module

    def forward(self, noise: Tensor, *conditions: Tensor) -> Tensor:
        model = self.model
        cond = _named(model, conditions)
        form = model.info.form
        if form.cond:
            cond[COND] = conds.prepared(form.cond.channels_first(cond[COND]), form)

        def F(x: Tensor, t: Tensor) -> Tensor:
            return torch.onnx.ops.symbolic(
                f"{DOMAIN}::F", (x, t, *cond.values()), dtype=x.dtype, shape=x.shape, version=1
            )

        return model.restore(model.info.sampler.run(F, lambda step: noise[step], self.times, model.sd, None))


def _named(model: Model, conditions: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return {kind.name: x for kind, x in zip(model.conditioning, conditions)}


def export(model: Model, path: Path, steps: int | None = None) -> dict[str, list[int | str]]:
    """Write the file, and return its inputs with their shapes."""
    kind = model.info.kind
    require(not model.info.sampler.is_velocity, f"scm export needs a consistency model, and this is a {kind} model")
    require(not model.info.lineage, "this model is a pipeline's own network: export it with --format diffusers")
    optional("onnxscript", "onnx")
    check_replaceable(path)
    sampler = Sampler(model.to("cpu"), model.info.steps if steps is None else steps).cpu()
    network = Network(model)
    size = sum(parameter.nbytes for part in (sampler, network) for parameter in part.parameters())
    require(size < LARGEST, f"the weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2")
    blank = model.conditioning.blank(5, torch.device("cpu"))
    inputs = {"noise": torch.zeros(len(sampler.times), 5, *model.info.form.shape), **blank}
    if own := model.info.form.cond:
        inputs[COND] = own.arranged(torch.zeros(5, *own.shape, dtype=torch.float64 if own.wide else torch.float32))
    axes: dict[str, int | None] = {"noise": 1}  # along which the samples lie
    with replacing(path) as partial:
        whole = _traced(sampler, axes, inputs, "samples")
        calls = [node for node in whole.graph if node.domain == DOMAIN]
        example = {"x": torch.zeros(5, *model.info.form.shape), "t": torch.zeros(*calls[0].inputs[1].shape), **blank}
        _put_in(whole, calls, _traced(network, {"x": 0, "t": None}, example, "F"))
        _plain_casts(whole)
        whole.producer_name = MARK
        optional("onnx_ir", "onnx").save(whole, partial, format="protobuf")
    return {name: ["N" if i == axes.get(name, 0) else n for i, n in enumerate(x.shape)] for name, x in inputs.items()}


def _traced(module: nn.Module, axes: dict[str, int | None], inputs: dict[str, Tensor], output: str) -> Any:
    """`axes` are those along which the samples lie in the first inputs. The others are conditions, a row a sample."""
    batch = torch.export.Dim("N")
    shapes: list[Any] = [None if axis is None else {axis: batch} for axis in axes.values()]
    if conditions := len(inputs) - len(axes):
        shapes.append(({0: batch},) * conditions)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[output],
            dynamic_shapes=shapes,
            dynamo=True,
            optimize=False,  # which takes longer than the export, and a runtime does it anyway
            verbose=False,
        )
    fixed = program.model.graph.inputs[0].shape.is_static()
    require(not fixed, "this network fixes its batch size when it is traced: write x.shape[0] in place of len(x)")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # these hold stack traces, with local paths
    return program.model


def _put_in(whole: Any, calls: list[Any], network: Any) -> None:
    """Replace each of the calls by the network's nodes. All share its weights."""
    ir = optional("onnx_ir", "onnx")
    body = network.graph
    for weight in list(body.initializers.values()):  # a function has none of its own, so they become inputs
        shared = ir.Value(name=f"F.{weight.name}", shape=weight.shape, type=weight.type, const_value=weight.const_value)
        whole.graph.register_initializer(shared)
        body.inputs.append(body.initializers.pop(weight.name))
        for call in calls:
            call.resize_inputs(len(body.inputs))
            call.replace_input_with(len(body.inputs) - 1, shared)
    function = ir.Function(DOMAIN, "F", graph=body, attributes=())
    whole.functions.update(network.functions | {function.identifier(): function})
    optional("onnx_ir.passes.common", "onnx").InlinePass()(whole)
    del whole.opset_imports[DOMAIN]


def _plain_casts(model: Any) -> None:
    """A runtime cannot fold a CastLike, and says so for each one."""
    ir = optional("onnx_ir", "onnx")
    passes = optional("onnx_ir.passes.common", "onnx")
    passes.ShapeInferencePass(strict_mode=False)(model)
    for node in model.graph.all_nodes():
        if node.op_type == "CastLike" and (dtype := node.inputs[1].dtype or node.outputs[0].dtype):
            node.op_type = "Cast"
            node.attributes["to"] = ir.AttrInt64("to", int(dtype))
            node.resize_inputs(1)
