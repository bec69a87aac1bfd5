"""TensorRT 10.3, 11 and TensorRT-RTX, with engines that ONNX Runtime runs on the stand-in driver's memory.

Each rule names the docstring that states it. Unless noted, it is the same in the bindings of 10.3.0, 11.4 and
TensorRT-RTX 1.7. Every call is also held to the signature of whichever real bindings are installed.
"""

import importlib
import json
import re
import weakref
from enum import Enum, IntEnum
from types import SimpleNamespace

import numpy as np
import onnx

from fobor.runtime.engines.onnxruntime import import_onnxruntime
from fobor.runtime.engines.tensorrt import build

REAL = next(map(importlib.import_module, build.installed()), None)
ONLY_IN_RTX = ("create_runtime_config", "num_compute_capabilities", "set_compute_capability")
Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


class Checked:
    """Passes on only what the real class has, called with a number of arguments that it takes."""

    def __init__(self, standin, real_name, trt):
        is_comparable = REAL and (build.is_rtx(REAL) or not trt.rtx)
        vars(self).update(standin=standin, real=getattr(REAL, real_name) if is_comparable else None, trt=trt)

    def __setattr__(self, name, value):
        self._check_exists(name)
        setattr(self.standin, name, value)

    def __getattr__(self, name):
        self._check_exists(name)
        if not callable(value := getattr(self.standin, name)):
            return value

        def call(*arguments):
            if self.real:
                signatures = re.findall(rf"{name}\(self: (.*)\) ->", getattr(self.real, name).__doc__)
                counts = [(len(re.findall(r", \w+: ", text)), text.count(" = ")) for text in signatures]
                fits = any(most - optional <= len(arguments) <= most for most, optional in counts)
                self.trt.driver.require(fits, f"{name} does not take {len(arguments)} arguments")
            return value(*arguments)

        return call

    def _check_exists(self, name):
        exists = (self.trt.rtx or name not in ONLY_IN_RTX) and (not self.real or hasattr(self.real, name))
        self.trt.driver.require(exists, f"this TensorRT has no {name}")


class TensorRt:
    """The module. A test sets `buildable`, `scratch_a_photo` and `fault`, and reads `built`, `loaded` and counts."""

    BuilderFlag = Enum("BuilderFlag", "TF32")
    TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
    NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
    ILogger = type("ILogger", (), {"Severity": Severity})
    nptype = staticmethod(lambda dtype: dtype)

    def __init__(self, driver, rtx):
        self.driver, self.rtx, self.__version__ = driver, rtx, "1.7" if rtx else "10.3"
        self.buildable, self.scratch_a_photo, self.fault = 4096, 4096, None
        self.built, self.loaded, self.enqueued, self.compiled = [], [], 0, 0
        if rtx:
            self.ComputeCapability = Enum("ComputeCapability", "CURRENT SM80 SM89")

    def Builder(self, logger):
        self.logger = logger
        return Checked(Builder(self), "Builder", self)

    def Runtime(self, logger):
        self.logger = logger
        return Checked(SimpleNamespace(deserialize_cuda_engine=self._deserialise), "Runtime", self)

    def OnnxParser(self, network, _logger):
        return Checked(SimpleNamespace(parse_from_file=network.standin.read), "OnnxParser", self)

    def refuse(self, message, result=False):
        """TensorRT raises nothing: it logs the cause, and gives False or None."""
        self.logger.log(Severity.ERROR, message)
        return result

    def _deserialise(self, data):
        self.driver.require(self.driver.device is not None, "an engine is loaded on the current device")
        if not data.startswith(b"{"):  # deserialize_cuda_engine
            return self.refuse("Serialization assertion failed.", None)
        self.loaded.append(plan := json.loads(data))
        return Checked(Engine(self, plan), "ICudaEngine", self)


class Network:
    def read(self, path):
        self.path, graph = path, onnx.load(path, load_external_data=False).graph
        self.inputs, self.outputs = list(graph.input), list(graph.output)
        self.num_inputs, self.num_outputs = len(self.inputs), len(self.outputs)
        self.get_input, self.get_output = self.inputs.__getitem__, self.outputs.__getitem__
        self.unmark_output = self.outputs.remove
        return True


class Config:
    def __init__(self, trt):
        self.trt, self.flags, self.profile = trt, {trt.BuilderFlag.TF32}, {}
        self.clear_flag, self.num_compute_capabilities = self.flags.remove, 0

    def add_optimization_profile(self, profile):
        self.profile = profile.standin.shapes
        return 0

    def set_compute_capability(self, _capability, index):
        return 0 <= index < self.num_compute_capabilities


class Builder:
    def __init__(self, trt):
        self.trt = trt

    def create_network(self, flags):
        self.trt.driver.require(flags == 2, "10.3 chooses its own precisions unless the network is strongly typed")
        return Checked(Network(), "INetworkDefinition", self.trt)

    def create_builder_config(self):
        return Checked(Config(self.trt), "IBuilderConfig", self.trt)

    def create_optimization_profile(self):
        shapes = {}
        profile = SimpleNamespace(shapes=shapes, set_shape=lambda name, *three: shapes.update({name: three}))
        return Checked(profile, "IOptimizationProfile", self.trt)

    def build_serialized_network(self, network, config):
        trt, network, config = self.trt, network.standin, config.standin
        trt.driver.require(not config.flags, "TF32 is on unless it is cleared")
        for tensor in network.inputs:  # set_shape: each dynamic input needs shapes, which keep its fixed dimensions
            fixed = [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]
            shapes = np.array(config.profile.get(tensor.name, [[-1]]))
            trt.driver.require(((shapes == fixed) | np.equal(fixed, 0)).all(), f"the profile misfits {tensor.name}")
        largest = next(iter(config.profile.values()))[2][0]
        if largest > trt.buildable:  # as in github.com/open-mmlab/mmdeploy/issues/1059
            for tactic in range(3):
                trt.logger.log(
                    Severity.WARNING,
                    f"Tactic Device request: {4364 - tactic}MB Available: 3788MB. Device memory is insufficient to use "
                    "tactic.",
                )
            return trt.refuse("Could not find any implementation for node MatMul_0.", None)
        outputs = [tensor.name for tensor in network.outputs]
        trt.built.append(plan := {"path": network.path, "profile": config.profile, "outputs": outputs, "to": largest})
        return json.dumps(plan).encode()


class Engine:
    def __init__(self, trt, plan):
        self.trt, self.profile, self.outputs, self.device = trt, plan["profile"], plan["outputs"], trt.driver.device
        options = (ort := import_onnxruntime()).SessionOptions()
        options.intra_op_num_threads = 1
        self.session = ort.InferenceSession(plan["path"], options, ["CPUExecutionProvider"])
        types = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32}
        inputs = {x.name: np.ones(self.profile[x.name][0], types[x.type]) for x in self.session.get_inputs()}
        self.examples = inputs | dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))
        self.num_io_tensors, self.get_tensor_name = len(self.examples), list(self.examples).__getitem__
        self.device_memory_size_v2 = trt.scratch_a_photo * plan["to"]

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode["INPUT" if name in self.profile else "OUTPUT"]

    def get_tensor_shape(self, name):
        return (-1, *self.examples[name].shape[1:])

    def get_tensor_dtype(self, name):
        return self.examples[name].dtype

    def get_tensor_profile_shape(self, name, _profile):
        return self.profile[name]

    def create_runtime_config(self):
        return Checked(RuntimeConfig(self.trt), "IRuntimeConfig", self.trt)

    def create_execution_context(self, config=None):
        if config:  # the sample api_usage.py of TensorRT-RTX: kernels are compiled in this call
            self.trt.compiled += not config.standin.cache.kernels
            config.standin.cache.kernels = b"kernels"
        try:
            return Checked(Context(self), "IExecutionContext", self.trt)
        except MemoryError:
            return self.trt.refuse("Error Code 2: OutOfMemory (Requested size was too large.)", None)


class RuntimeCache:
    kernels = b""

    def serialize(self):
        return self.kernels

    def deserialize(self, blob):
        """A blob that is not valid here gives False, and leaves the cache unchanged."""
        self.kernels = blob if blob == b"kernels" else self.kernels
        return blob == b"kernels"


class RuntimeConfig:
    def __init__(self, trt):
        self.trt, self.cache = trt, RuntimeCache()

    def create_runtime_cache(self):
        return Checked(RuntimeCache(), "IRuntimeCache", self.trt)

    def set_runtime_cache(self, cache):
        self.cache = cache.standin
        return True


class Context:
    def __init__(self, engine):
        self.engine, self.trt, self.require = engine, engine.trt, engine.trt.driver.require
        self.rows, self.addresses, self.queued, driver = {}, {}, False, engine.trt.driver
        weakref.finalize(self, driver.blocks.pop, driver.allocate(engine.device_memory_size_v2, engine.device))

    def set_input_shape(self, name, shape):
        self.require(isinstance(shape, tuple | list), "set_input_shape takes a tuple or a list")
        least, _, most = self.engine.profile[name]
        if not all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True)):
            return self.trt.refuse("Set dimension is outside of the profile.")
        self.rows[name] = shape[0]
        return True

    def set_tensor_address(self, name, address):
        self.require(type(address) is int, "set_tensor_address takes a plain int in 10.3")
        self.addresses[name] = address
        return name in self.engine.examples

    def execute_async_v3(self, stream):
        engine, driver = self.engine, self.trt.driver
        self.require(type(stream) is int and stream, "execute_async_v3 takes a stream that is not the default one")
        self.require(driver.device == engine.device, "an engine runs on the device that it was loaded on")
        self.require(set(self.rows) == set(engine.profile), "every input's shape must be set")
        self.require(set(self.addresses) == set(engine.examples), "some memory is not set")
        self.require(not self.queued, "a context runs one batch at a time")
        if self.trt.fault:
            return self.trt.refuse(self.trt.fault)
        self.trt.enqueued += 1
        self.queued, (rows,) = True, set(self.rows.values())

        def tensor(name):
            example = engine.examples[name]
            memory = driver.view(self.addresses[name], rows * example.nbytes, engine.device)
            return memory.view(example.dtype).reshape(rows, *example.shape[1:])

        def work():
            self.queued = False
            values = engine.session.run(engine.outputs, {name: tensor(name) for name in engine.profile})
            for name, value in zip(engine.outputs, values, strict=True):
                tensor(name)[:] = value

        driver.enqueue(stream, work)
        return True
