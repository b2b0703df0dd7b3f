"""The contenders. Each takes a callable and its arguments, and returns a callable that does the same."""

import importlib.util
import os
import tempfile

import torch


def eager(program, args):
    return program


def torchwick(program, args):
    import torchwick

    return torchwick.compile(program, fullgraph=True)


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


def onnxruntime(program, args):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_onnx_file(program, args), options, ["CPUExecutionProvider"])
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), args)}
    return lambda *args: torch.from_numpy(session.run(None, feed)[0])


def openvino(program, args):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(_onnx_file(program, args), "CPU", settings).create_infer_request()
    feed = [tensor.numpy() for tensor in args]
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
