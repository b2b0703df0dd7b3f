"""The contenders. Each takes a callable and its arguments, and returns a callable that does the same."""

import importlib.util
import os
import tempfile

import torch


def eager(program, args):
    return program


def torchwick(program, args, precision="float32"):
    import torchwick

    return torchwick.compile(
        program if precision == "float32" else torchwick.quantize(program, precision), fullgraph=True
    )


def require_native(compiled):
    import torchwick

    if fallbacks := torchwick.stats(compiled).fallbacks:
        raise RuntimeError(f"not native: {', '.join(fallbacks)}")


def torch_compile(program, args):
    return torch.compile(program, fullgraph=True)


def frozen(program, args):
    from torch._inductor import config

    config.freezing = True  # what TORCHINDUCTOR_FREEZING=1 sets
    return torch_compile(program, args)


def jit(program, args):
    return torch.jit.freeze(torch.jit.trace(_AsModule(program).eval(), args, check_trace=False))


class _AsModule(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, *args):
        return self.program(*args)


def _onnx_file(program, args):
    path = os.path.join(tempfile.mkdtemp(), "model.onnx")
    torch.onnx.export(_AsModule(program).eval(), args, path, verbose=False)
    return path


def onnxruntime(program, args, precision="float32"):
    import onnxruntime

    path = _onnx_file(program, args)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        _with_dynamic_int8(path) if precision == "int8" else path, options, ["CPUExecutionProvider"]
    )
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), args)}
    return lambda *args: torch.from_numpy(session.run(None, feed)[0])


def _with_dynamic_int8(path):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]
    quantize_dynamic(model, quantized := f"{path}.int8", ["MatMul"], per_channel=True)
    return quantized


def openvino(program, args, precision="float32"):
    """Its int8 is calibrated on the very input that it is then given."""
    import openvino

    core, feed = openvino.Core(), [tensor.numpy() for tensor in args]
    model = core.read_model(_onnx_file(program, args))
    if precision == "int8":
        import nncf

        has_attention = any(op.get_type_name() == "Softmax" for op in model.get_ops())
        model = nncf.quantize(
            model, nncf.Dataset([feed]), model_type=nncf.ModelType.TRANSFORMER if has_attention else None
        )
    hint = "bf16" if precision == "bfloat16" else "f32"
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda *args: torch.from_numpy(request.infer(feed, share_inputs=True, share_outputs=True)[0])


SYSTEMS = {
    "eager": eager,
    "torch.compile": torch_compile,
    "frozen": frozen,
    "jit": jit,
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "torchwick": torchwick,
}
OPTIONAL = ("onnxruntime", "openvino")


def installed():
    return [name for name in SYSTEMS if name not in OPTIONAL or importlib.util.find_spec(name)]
