"""Runs a module of one input and one output in ONNX Runtime or OpenVINO, in float32 on PyTorch's number of threads."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy
import torch

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
Engine = Callable[[numpy.ndarray], numpy.ndarray]


def _onnx_runtime(path: Path) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda given: session.run(None, {name: given})[0]


def _openvino(path: Path) -> Engine:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(path, "CPU", settings).create_infer_request()
    return lambda given: request.infer([given], share_inputs=True)[0]


def exported(runtime: str, model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    @functools.cache
    def engine_for(given: torch.Tensor) -> Engine:
        with tempfile.TemporaryDirectory() as folder:
            torch.onnx.export(model, (given,), path := Path(folder, "model.onnx"), external_data=False, verbose=False)
            return (_onnx_runtime if runtime == ONNX_RUNTIME else _openvino)(path)

    return lambda given: torch.from_numpy(engine_for(given)(given.numpy()))
