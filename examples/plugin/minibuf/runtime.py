"""minibuf's runtime. tensorway imports it when it first meets an unknown file, or the name "minibuf"."""

import tensorway as tw

from .engine import Session


class MinibufRunner(tw.Runner):
    backend = "minibuf"  # so `run` gets Buffers
    reuses_outputs = True  # so Model copies them. As thread_safe is not set, calls also take turns.

    def __init__(self, session):
        self.session = session
        self.inputs = [tw.ValueInfo("x", tw.float32, ("batch", len(session.weights)))]
        self.outputs = [tw.ValueInfo("y", tw.float32, ("batch", len(session.bias)))]

    def run(self, inputs, options):
        return [self.session.infer(inputs["x"])]


class MinibufRuntime(tw.Runtime):
    name = "minibuf"
    extensions = (".minibuf",)

    def load(self, source, device, options):
        if device != "cpu":
            raise tw.DeviceError(f"minibuf runs on the CPU, not on {device}")
        if options is not None:
            raise tw.ArgumentError("minibuf takes no options")
        return MinibufRunner(Session(source))
