"""A Model call on OpenVINO beside hand-written glue, on one operator, PyTorch in and out."""

import os
from importlib.metadata import version

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import openvino as ov
import torch
from openvino import opset13
from timing import nanoseconds, print_machine, table

import tensorway as tw


def compiled_for(operator, count):
    inputs = [opset13.parameter([-1, 4], ov.Type.f32) for _ in range(count)]
    settings = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": 1}
    return ov.Core().compile_model(ov.Model([operator(*inputs)], inputs), "CPU", settings)


def main():
    print_machine()
    print(f"openvino {version('openvino')}")
    rows = []
    for label, operator, inputs in (("one input", opset13.relu, "x"), ("two inputs", opset13.add, "xy")):
        compiled = compiled_for(operator, len(inputs))
        request = compiled.create_infer_request()
        names = {"torch": torch, "Tensor": ov.Tensor, "model": tw.Model(compiled), "request": request}
        names |= {
            "x": torch.ones(2, 4),
            "y": torch.ones(2, 4),
            "infer": super(ov.InferRequest, request).infer,
        }
        ours = f"model({', '.join(inputs)})[0]"
        arrays = ", ".join(f"{name}.numpy()" for name in inputs)
        usual = f"torch.from_numpy(request.infer([{arrays}], share_inputs=True)[0])"
        # This skips OpenVINO's Python layer. Like the usual glue, it serves one thread and copies its output.
        tensors = ", ".join(f"{slot}: Tensor({name}.numpy(), True)" for slot, name in enumerate(inputs))
        fastest = f"torch.from_numpy(infer({{{tensors}}}, False, False).popitem()[1])"
        time = nanoseconds([ours, fastest, usual], names)
        micros = [f"{time[each] / 1000:.1f}" for each in (ours, fastest, usual)]
        rows.append([label, *micros, *(f"{time[ours] / time[each]:.2f}×" for each in (fastest, usual))])
    table(["call", "`Model`, µs", "fastest glue, µs", "usual glue, µs", "to fastest", "to usual"], rows)


if __name__ == "__main__":
    main()
